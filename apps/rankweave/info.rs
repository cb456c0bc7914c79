//! `rankweave info`.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use rankweave::{Comm, Device, Hdf5, LibraryInfo, Topology};
use serde_json::json;

use crate::Common;
use crate::launch::{Ranks, launch, say};

pub fn main(common: &Common) -> u8 {
    let work = |Ranks { runtime, comm }: &Ranks, ()| {
        if comm.rank() == 0 {
            let libraries = [runtime.libraries(), vec![Hdf5::library()]].concat();
            if common.json { print_json(comm.topology(), &libraries) } else { print_text(comm, &libraries) }
        }
        Ok(())
    };
    launch(common.overrides().options().map(|options| (options, ())), work, |_| None)
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn nodes(topology: &Topology) -> usize {
    topology.ranks().iter().map(|rank| rank.node).collect::<BTreeSet<_>>().len()
}

/// The first line of a report.
pub fn summary(comm: &Comm) -> String {
    let (topology, version) = (comm.topology(), env!("CARGO_PKG_VERSION"));
    let [ranks, nodes] = [counted(comm.size(), "rank"), counted(nodes(topology), "node")];
    let why = topology.fallback().map(|why| format!(", because {why}")).unwrap_or_default();
    let several = Some(comm.devices().len())
        .filter(|&count| count > 1)
        .map(|count| format!(", {count} devices on rank 0"))
        .unwrap_or_default();
    format!(
        "rankweave {version}: {ranks} on {nodes}, backend {} ({}{several}){why}",
        topology.backend(),
        comm.device().info().name
    )
}

fn pairs(topology: &Topology) -> impl Iterator<Item = (usize, usize)> {
    let size = topology.ranks().len();
    (0..size).flat_map(move |a| (a + 1..size).map(move |b| (a, b)))
}

fn print_json(topology: &Topology, libraries: &[LibraryInfo]) {
    let route =
        |(a, b)| json!({"ranks": [a, b], "route": topology.route(a, b), "reason": topology.reason(a, b)});
    say(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "size": topology.ranks().len(),
        "nodes": nodes(topology),
        "backend": topology.backend(),
        "fallback": topology.fallback(),
        "ranks": topology.ranks(),
        "devices": Device::list(topology.backend()).unwrap_or_default(),
        "libraries": libraries,
        "routes": pairs(topology).map(route).collect::<Vec<_>>(),
    }));
}

fn print_text(comm: &Comm, libraries: &[LibraryInfo]) {
    const LISTED_PAIRS: usize = 28;
    let topology = comm.topology();
    say(summary(comm));
    say("\nlibraries on rank 0");
    for LibraryInfo { name, detail, .. } in libraries {
        say(format_args!("  {name:<12} {detail}"));
    }
    say("\ndevices that rank 0 sees");
    Device::list(topology.backend()).iter().flatten().for_each(|device| say(format_args!("  {device}")));
    if comm.devices().len() > 1 {
        say(format_args!("\ndevices that it uses\n  {}", comm.devices().to_string().replace('\n', "\n  ")));
    }
    let width = topology.ranks().iter().map(|rank| rank.host.len()).max().unwrap_or(0).max(4);
    say(format_args!("\nrank  {:<width$}  local  threads  memory cap  device", "host"));
    for (number, rank) in topology.ranks().iter().enumerate() {
        let (device, cap) = (&rank.device, ByteSize(rank.device_memory as u64).to_string());
        let ordinals = Vec::from_iter(
            [device].into_iter().chain(&rank.other_devices).map(|device| device.ordinal.to_string()),
        );
        say(format_args!(
            "{number:>4}  {:<width$}  {:>5}  {:>7}  {cap:>10}  {} {}: {}",
            rank.host,
            rank.local_rank,
            rank.threads,
            device.backend,
            ordinals.join(","),
            device.name
        ));
    }
    let mut routes = BTreeMap::<_, (usize, Vec<String>)>::new();
    for (a, b) in pairs(topology) {
        let (count, listed) = routes.entry((topology.route(a, b), topology.reason(a, b))).or_default();
        *count += 1;
        listed.extend((*count <= LISTED_PAIRS).then(|| format!("{a}-{b}")));
    }
    for ((route, reason), (count, listed)) in routes {
        let rest = if count > listed.len() { " ... (--json lists all)" } else { "" };
        say(format_args!(
            "\nroute {route}: {reason}\n  {}: {}{rest}",
            counted(count, "pair"),
            listed.join(" ")
        ));
    }
}
