//! Checks all steps before any runs, and works out what each needs and what can overlap.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Job;
use super::checkpoint::Finished;
use super::earlier::{ResultSpec, ResultSpecs};
use super::footprint::{Footprint, total};
use super::report::joined;
use super::source::Origin;
use super::step::{Prepared, Setting};
use crate::comm::Comm;
use crate::device::Backend;
use crate::error::{Result, bytes, ensure, error, printable};
use crate::io::Written;
use crate::layout::{Axis, Layout};
use crate::linalg::{GemmSchedule, Machine};
use crate::memory::available_host_memory;

/// The bytes of memory that a forecast assumes for a GPU, if it has seen none.
const ASSUMED_GPU: usize = 64 << 30;
const MOST_FORECAST_RANKS: usize = 1 << 20;

/// The ranks that a job is prepared for.
pub(super) struct Target {
    machine: Machine,
    backend: Backend,
    /// The free memory of the rank that has least.
    available: Footprint,
    slab: usize,
}

impl Target {
    /// Every rank must call it.
    pub fn of(comm: &Comm) -> Result<Self> {
        let ranks = comm.topology().ranks();
        let neighbours =
            ranks.iter().filter(|other| other.host == ranks[comm.member(comm.rank())].host).count();
        let all = comm.share(
            "count memory",
            Ok(Some(Footprint {
                device: comm.device().available_memory(),
                host: available_host_memory() / neighbours,
            })),
        )?;
        let device = all.iter().map(|own| own.device).min().unwrap_or(0);
        let host = all.iter().map(|own| own.host).min().unwrap_or(0);
        Ok(Self {
            machine: Machine::of(comm),
            backend: comm.topology().backend(),
            available: Footprint { device, host },
            slab: comm.limits().slab,
        })
    }

    /// The target of a forecast for `ranks` ranks. Each is like one of these, or as the job asks, and has unlimited
    /// host memory.
    pub fn imagined(self, job: &Job, comm: &Comm, ranks: usize) -> Result<Self> {
        ensure!(
            (1..=MOST_FORECAST_RANKS).contains(&ranks),
            "a forecast is for 1 to {MOST_FORECAST_RANKS} ranks, not {ranks}"
        );
        let backend = if job.options.backend == Backend::Auto { self.backend } else { job.options.backend };
        let usual = match backend {
            Backend::Cpu => usize::MAX / 4,
            seen if seen == self.backend => self.available.device,
            _ => ASSUMED_GPU,
        };
        let machine =
            Machine::new(ranks, backend == Backend::Cpu, comm.topology().ranks()[0].threads, comm.limits());
        let machine = if backend == self.backend {
            machine.with_device(&comm.topology().ranks()[0].device)
        } else {
            machine
        };
        Ok(Self {
            machine,
            backend,
            available: Footprint { device: job.options.device_memory.unwrap_or(usual), host: usize::MAX },
            ..self
        })
    }

    /// The host memory that a footprint takes. On the CPU that includes its device memory.
    fn host_part(&self, memory: Footprint) -> usize {
        total([memory.host, if self.machine.is_cpu { memory.device } else { 0 }])
    }

    fn check(&self, needed: Footprint) -> Result<()> {
        let kinds = [
            ("device", needed.device, self.available.device),
            ("host", self.host_part(needed), self.available.host),
        ];
        kinds.into_iter().find(|(_, needed, available)| needed > available).map_or(Ok(()), |(kind, needed, available)| {
            let (much, little) = (bytes(needed), bytes(available));
            Err(error!(
                OutOfMemory,
                "a rank needs {much} ({needed} bytes) of {kind} memory, and {little} ({available} bytes) is available; use more ranks or devices"
            )
            .agreed())
        })
    }

    /// Whether there is room to spare, also for the slack in blocks that the pool reuses.
    fn is_roomy(&self, needed: Footprint) -> bool {
        needed.device <= self.available.device / 4 * 3
            && self.host_part(needed) <= self.available.host / 4 * 3
    }
}

pub(super) struct Item {
    pub step: Box<dyn Prepared>,
    /// The memory that a rank holds while the step runs.
    memory: Footprint,
    /// Whether the result before it is written, and the inputs after it are read, while it computes.
    pub overlaps: bool,
    /// Whether it needs nearly all device memory.
    pub is_tight: bool,
}

pub(super) struct JobSchedule<'a> {
    /// The results of the steps that an earlier run has finished. Those that are used again will be on the host.
    pub restored: Vec<ResultSpec>,
    /// The steps that are still to run.
    pub items: Vec<Item>,
    /// The last step that uses each result.
    pub last_use: FxHashMap<&'a str, usize>,
}

impl<'a> JobSchedule<'a> {
    /// Every rank must call it.
    pub fn new(job: &'a Job, comm: &Comm, target: &Target, finished: &[Finished]) -> Result<Self> {
        let fingerprint =
            BuildHasherDefault::<DefaultHasher>::new().hash_one((&job.text, &job.overrides.settings));
        comm.agree_on(&format!("the job with checksum {fingerprint:016x}"), Ok(()))?;
        let mut last_use = FxHashMap::default();
        for (index, entry) in job.steps.iter().enumerate().skip(finished.len()) {
            for source in entry.step.sources() {
                if let Origin::Result { name, .. } = source.data() {
                    last_use.insert(&**name, index);
                }
            }
        }
        let (mut items, mut result_specs) = (Vec::<Item>::new(), ResultSpecs::default());
        // The memory of the results that are being kept, and of those that each step is the last to use.
        let (mut kept, mut released) = (Footprint::default(), vec![Footprint::default(); job.steps.len()]);
        let restore = |written: &Written| {
            let slot = written.slot()?;
            let rows = Layout::of_rows(
                Axis::even(slot.dims[0], target.machine.ranks),
                slot.dims.get(1).copied().unwrap_or(1),
            );
            Ok(ResultSpec::new(slot, rows, true))
        };
        let restored =
            finished.iter().flat_map(|step| &step.results).map(restore).collect::<Result<Vec<_>>>();
        let restored = comm.agree_on("restore results", restored)?;
        for spec in &restored {
            if let Some(&last) = last_use.get(&*spec.slot.name) {
                [kept, released[last]] =
                    [kept, released[last]].map(|sum| [sum, spec.footprint()].into_iter().sum());
            }
            result_specs.insert(spec.slot.name.clone(), spec.clone());
        }
        for (index, entry) in job.steps.iter().enumerate().skip(finished.len()) {
            let later = |name: &str| last_use.get(name).copied().filter(|&last| last > index);
            let (available, is_used_later) =
                (target.available.device - kept.device, later(&entry.step.results()[0]).is_some());
            let setting =
                Setting { comm, machine: &target.machine, earlier: &result_specs, available, is_used_later };
            let step = entry.step.prepare(&setting).map_err(|failure| job.blame(index, failure))?;
            // File I/O needs a staging slab in host memory, unless the tile itself is there.
            let own = step.memory();
            let slab = if target.machine.is_cpu || step.result_specs()[0].on_host {
                0
            } else {
                own.device.min(target.slab)
            };
            let memory = [kept, own, Footprint::of(slab, true)].into_iter().sum();
            target.check(memory).map_err(|failure| job.blame(index, failure))?;
            for spec in step.result_specs() {
                if let Some(last) = later(&spec.slot.name) {
                    [kept, released[last]] =
                        [kept, released[last]].map(|sum| [sum, spec.footprint()].into_iter().sum());
                }
                result_specs.insert(spec.slot.name.clone(), spec);
            }
            kept = Footprint {
                device: kept.device - released[index].device,
                host: kept.host - released[index].host,
            };
            items.push(Item {
                step,
                memory,
                overlaps: false,
                is_tight: memory.device > target.available.device / 4 * 3,
            });
        }
        for index in (0..items.len()).filter(|_| job.steps.len() > 1) {
            let before = index.checked_sub(1).map(|before| items[before].step.result_specs().swap_remove(0));
            let leaving = before
                .filter(|spec| !last_use.contains_key(&*spec.slot.name))
                .as_ref()
                .map(ResultSpec::footprint);
            let coming = items.get(index + 1).and_then(|next| next.step.loads());
            let memory = [items[index].memory].into_iter().chain(leaving).chain(coming).sum();
            if items[index].step.loads().is_some() && target.is_roomy(memory) {
                (items[index].memory, items[index].overlaps) = (memory, true);
            }
        }
        Ok(Self { restored, items, last_use })
    }

    pub fn forecast(&self, job: &Job, target: &Target) -> Forecast {
        let step = |(index, Item { step, memory, overlaps, .. }): (usize, &Item)| {
            let slot = step.result_specs().swap_remove(0).slot;
            StepForecast {
                step: index + 1,
                op: job.steps[index].op,
                result: slot.name.clone(),
                shape: slot.dims.clone(),
                dtype: slot.cell().to_string(),
                schedule: step.gemm_schedule(),
                bytes_sent: step.bytes_sent(),
                overlaps: *overlaps,
                device_memory: memory.device,
                host_memory: target.host_part(*memory),
            }
        };
        let steps: Vec<_> = (job.steps.len() - self.items.len()..).zip(&self.items).map(step).collect();
        let peak = |of: fn(&StepForecast) -> usize| steps.iter().map(of).fold(0, usize::max);
        let (device_memory, host_memory) = (peak(|step| step.device_memory), peak(|step| step.host_memory));
        Forecast { ranks: target.machine.ranks, backend: target.backend, device_memory, host_memory, steps }
    }
}

/// What a job would do, and the memory that it would take on the rank that needs most.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Forecast {
    /// The ranks that it is for.
    pub ranks: usize,
    /// Their back end.
    pub backend: Backend,
    /// The most bytes of device memory at any time.
    pub device_memory: usize,
    /// The most bytes of host memory, beyond what a rank has when it starts. On the CPU this includes the former.
    pub host_memory: usize,
    /// Each step.
    pub steps: Vec<StepForecast>,
}

/// What one step would do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepForecast {
    /// Its place in the job, from 1.
    pub step: usize,
    /// Its `op`.
    pub op: &'static str,
    /// The name of the result's dataset.
    pub result: String,
    /// The result's one or two sizes.
    pub shape: Vec<usize>,
    /// The result's element type.
    pub dtype: String,
    /// How it multiplies, if it does.
    pub schedule: Option<GemmSchedule>,
    /// The bytes that all ranks together send to each other. For an exchange or a collective, the size of its result.
    pub bytes_sent: u64,
    /// Whether its neighbours' files are read and written while it computes.
    pub overlaps: bool,
    /// The bytes that a rank holds on its device meanwhile.
    pub device_memory: usize,
    /// The same on the host.
    pub host_memory: usize,
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory = |device: usize, host: usize| {
            format!("{} on the device, {} on the host", bytes(device), bytes(host))
        };
        writeln!(f, "dry run for {}, backend {}", crate::error::counted(self.ranks, "rank"), self.backend)?;
        for StepForecast {
            step,
            op,
            result,
            shape,
            dtype,
            schedule,
            bytes_sent,
            overlaps,
            device_memory,
            host_memory,
        } in &self.steps
        {
            writeln!(f, "step {step}: {op} -> {} {} {dtype}", printable(result), joined(shape, "x"))?;
            match schedule {
                Some(schedule) => writeln!(f, "  schedule: {schedule}")?,
                None => writeln!(f, "  moves about {} between ranks", bytes(*bytes_sent as usize))?,
            }
            let beside = if *overlaps { "; other steps' files are read and written meanwhile" } else { "" };
            writeln!(f, "  memory per rank: {}{beside}", memory(*device_memory, *host_memory))?;
        }
        write!(f, "peak memory per rank: {}", memory(self.device_memory, self.host_memory))
    }
}
