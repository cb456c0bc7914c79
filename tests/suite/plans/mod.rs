//! Execution plans: checking them, which needs no ranks, and running them.

mod check;
mod corpus;
mod forms;
mod groups;
mod run;

use std::fmt::Debug;

use rand::Rng;
use rankweave::{Algorithm, Collective, Comm, Parts, Plan, Reducible};
use serde_json::{Value, json};

use crate::data::{Buffer, Place, rng, stamp};

const ALGORITHMS: [Algorithm; 5] = [
    Algorithm::Direct,
    Algorithm::Pairwise,
    Algorithm::Bruck,
    Algorithm::TwoLevel(None),
    Algorithm::TwoLevel(std::num::NonZeroUsize::new(3)),
];

/// An op in a short notation: `put i0 > 1.s2+3` sends input chunk 0 to three of rank 1's scratch chunks from 2 on,
/// `signal 1` goes to rank 1, `put:port` uses a port, `copy/1/2` is the second of two blocks in a group, and
/// `pipeline 64 1 {op, op}` has 64-byte units over one chunk.
fn op(text: &str) -> Value {
    let (text, body) = text.split_once('{').unwrap_or((text, ""));
    let (head, rest) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
    let (head, kind) = head.split_once(':').unwrap_or((head, "memory"));
    let head: Vec<_> = head.split('/').collect();
    let number = |text: &str| text.parse::<u64>().unwrap();
    let mut op = json!({"name": head[0], "channel_type": kind});
    if let [_, member, members] = head[..] {
        op["tbg_info"] = json!({"tb_id": number(member), "tbg_size": number(members)});
    }
    let Some((sources, targets)) = rest.split_once('>') else {
        let ids: Vec<_> = rest.split_whitespace().map(number).collect();
        (op["channel_ids"], op["semaphore_ids"]) = (json!(ids), json!(ids));
        (op["barrier_id"], op["num_threadblocks"]) = (json!(ids.first()), json!(ids.get(1)));
        if !body.is_empty() {
            op["iter_context"] = json!({"unit_size": ids[0], "num_chunks": ids[1]});
            op["ops"] = body.trim().trim_end_matches('}').split(',').map(self::op).collect();
        }
        return op;
    };
    let operand = |word: &str| {
        let (word, size) = word.split_once('+').unwrap_or((word, "1"));
        let (rank, word) = word.split_once('.').unwrap_or(("", word));
        let mut operand = json!({"index": number(&word[1..]), "size": number(size)});
        match rank {
            "" => operand["type"] = json!(word[..1]),
            rank => operand["buffer_id"] = json!(3 * number(rank) as usize + "ios".find(&word[..1]).unwrap()),
        }
        operand
    };
    op["src_buff"] = sources.split_whitespace().map(operand).collect();
    op["dst_buff"] = targets.split_whitespace().map(operand).collect();
    op["channel_ids"] =
        targets.split_whitespace().filter_map(|word| Some(number(word.split_once('.')?.0))).collect();
    op
}

/// A plan from each rank's blocks, with `|` between blocks and `;` between ops. Every block has a channel of each
/// type to every rank.
fn written(collective: &str, [input, output]: [usize; 2], ranks: &[&str]) -> Value {
    let (all, buffers) = (Vec::from_iter(0..ranks.len()), Vec::from_iter(0..3 * ranks.len()));
    let kinds = ["memory", "port"];
    let block = |(id, ops): (usize, &str)| {
        json!({
            "id": id,
            "ops": ops.split(';').filter(|op| !op.trim().is_empty()).map(op).collect::<Value>(),
            "channels": kinds.map(|kind| json!({"channel_type": kind, "channel_ids": all})),
            "remote_buffer_refs": kinds.map(|kind| json!({"access_channel_type": kind, "remote_buffer_ids": buffers})),
        })
    };
    let gpu = |(id, blocks): (usize, &&str)| {
        json!({
            "id": id, "input_chunks": input, "output_chunks": output, "scratch_chunks": 8,
            "channels": kinds.map(|kind| json!({"channel_type": kind, "connected_to": all})),
            "remote_buffers": buffers.iter().map(|id| json!({"rank": id / 3, "type": "ios"[id % 3..][..1]})).collect::<Value>(),
            "semaphores": [{"init_value": 0}, {"init_value": 1}],
            "threadblocks": blocks.split('|').enumerate().map(block).collect::<Value>(),
        })
    };
    let gpus: Value = ranks.iter().enumerate().map(gpu).collect();
    json!({"name": "written", "collective": collective, "protocol": "LL", "inplace": false, "gpus": gpus})
}

fn load(plan: &Value) -> rankweave::Result<Plan> {
    Plan::from_json(&plan.to_string())
}

/// A type of element: how to make one whose sums are the same in any order, and how to add two.
type Kind<T> = (fn(u64) -> T, fn(T, T) -> T);

const WORDS: Kind<u32> = (|bits| bits as u32, u32::wrapping_add);

/// A rank's input and output by the collective's definition. For a sendrecv or broadcast, `source` is who sends to it.
fn by_definition<T: Copy>(
    comm: &Comm,
    plan: &Plan,
    share: usize,
    source: usize,
    seed: usize,
    (value, add): Kind<T>,
) -> [Vec<T>; 2] {
    let (me, ranks) = (comm.rank(), 0..comm.size());
    let of = |rank: usize, part: usize| {
        (part * share..(part + 1) * share).map(move |index| value(stamp(rank, seed, index)))
    };
    let sum = |part: usize| {
        ranks
            .clone()
            .map(|rank| of(rank, part).collect::<Vec<_>>())
            .reduce(|sum, next| sum.into_iter().zip(next).map(|(a, b)| add(a, b)).collect())
            .unwrap()
    };
    let (one, all) = (of(me, 0).collect(), ranks.clone().flat_map(|part| of(me, part)).collect());
    match plan.collective() {
        Collective::AllToAll => [all, ranks.clone().flat_map(|rank| of(rank, me)).collect()],
        Collective::AllGather => [one, ranks.clone().flat_map(|rank| of(rank, 0)).collect()],
        Collective::AllReduce => [one, sum(0)],
        Collective::ReduceScatter => [all, sum(me)],
        _ => [one, of(source, 0).collect()],
    }
}

/// Runs a plan with separate buffers. The output's one spare element must stay.
fn assert_runs<T: Reducible + PartialEq + Debug>(
    comm: &Comm,
    plan: &Plan,
    share: usize,
    source: usize,
    places: [Place; 2],
    kind: Kind<T>,
) {
    let [input, mut expected] = by_definition(comm, plan, share, source, share % 64, kind);
    expected.push(kind.0(7));
    let (send, mut recv) = (
        Buffer::new(comm, places[0], &input),
        Buffer::new(comm, places[1], &vec![kind.0(7); expected.len()]),
    );
    comm.run_plan(plan, send.view(), recv.view_mut()).unwrap();
    assert!(
        recv.to_vec() == expected && send.to_vec() == input,
        "{plan:?} with shares of {share} in {places:?}"
    );
}

/// Skewed, sparse, empty and random counts, of up to `most`.
fn count_patterns(ranks: usize, most: usize) -> [Vec<Vec<usize>>; 4] {
    let mut rng = rng(ranks as u64);
    let matrix = |count: &mut dyn FnMut(usize, usize) -> usize| {
        (0..ranks).map(|from| (0..ranks).map(|to| count(from, to)).collect()).collect()
    };
    [
        matrix(&mut |from, to| (most >> (3 * to).min(40)) + from % 2),
        matrix(&mut |from, to| if from > 0 && to == (from + 2) % ranks { most / from } else { 0 }),
        matrix(&mut |_, _| 0),
        matrix(&mut |_, _| rng.random_range(0..most).saturating_sub(most / 4)),
    ]
}

/// This rank's data and parts: to send, and to receive.
fn sides(comm: &Comm, counts: &[Vec<usize>]) -> [(Vec<u16>, Parts); 2] {
    [0, 1].map(|side| {
        let pairs =
            (0..comm.size()).map(|peer| if side == 0 { (comm.rank(), peer) } else { (peer, comm.rank()) });
        let values = pairs
            .clone()
            .flat_map(|(from, to)| (0..counts[from][to]).map(move |index| stamp(from, to, index) as u16));
        (values.collect(), Parts::counts(&pairs.map(|(from, to)| counts[from][to]).collect::<Vec<_>>()))
    })
}

fn assert_exchanges(comm: &Comm, plan: &Plan, counts: &[Vec<usize>], places: [Place; 2]) {
    let [(input, sent), (expected, received)] = sides(comm, counts);
    let (send, mut recv) =
        (Buffer::new(comm, places[0], &input), Buffer::new(comm, places[1], &vec![7; expected.len()]));
    comm.all_to_allv_with(plan, send.view(), sent, recv.view_mut(), received).unwrap();
    assert!(recv.to_vec() == expected, "{plan:?} with {counts:?} in {places:?}");
}
