//! What the check lets through, and how it explains the rest.

use rankweave::{ErrorKind, Plan};
use serde_json::{Value, json};

use super::{load, written};
use crate::data::assert_refused;

/// Rank 0's input is to reach both outputs.
fn broadcast(zero: &str, one: &str) -> Value {
    written("broadcast", [2, 2], &[&format!("{zero} | copy i0+2 > o0+2"), one])
}

#[track_caller]
fn refused(plan: &Value, words: &[&str]) {
    assert_refused(load(plan), ErrorKind::Invalid, words);
}

#[test]
fn every_kind_of_ordering_counts() {
    for (zero, one) in [
        ("put i0+2 > 1.s0+2; signal 1", "wait 0; copy s0+2 > o0+2"),
        (
            "put i0 i1 > 1.s1 1.s0; rlxsignal 1",
            "rlxwait 0; sem_release 0 | sem_acquire 0; copy s1 > o0; copy s0 > o1",
        ),
        (
            "pws:port i0+2 > 1.s0+2",
            "wait:port 0; barrier 3 2; copy/0/2 s0+2 > o0+2 | barrier 3 2; copy/1/2 s0+2 > o0+2",
        ),
        ("copy i0+2 > s0+2; signal 1", "wait 0; get 0.s0+2 > o0+2"),
        ("ppkt/0/2 i0+2 > 1.s0+2 | ppkt/1/2 i0+2 > 1.s0+2", "upkt s0 > o0 | upkt s1 > o1"),
        ("cpkt i0+2 > s0+2; ppkt:port s0+2 > 1.s2+2", "upkt s2+2 > o0+2"),
        // A flush, or an answer, frees a port's source.
        ("copy i0 > s0; pwsf:port s0 > 1.o0; copy i1 > s0; pws:port s0 > 1.o1", "wait:port 0; wait:port 0"),
        ("copy i0 > s0; pws:port s0 > 1.o0; wait 1; copy i1 > s0; put s0 > 1.o1", "wait:port 0; signal 0"),
        // Blocks that share a channel: in a known order, and in any.
        (
            "put i0 > 1.s0; signal 1; sem_release 0 | sem_acquire 0; put i1 > 1.s1; signal 1",
            "wait 0; copy s0 > o0; wait 0; copy s1 > o1",
        ),
        ("put i0 > 1.s0; signal 1 | put i1 > 1.s1; signal 1", "wait 0; wait 0; copy s0+2 > o0+2"),
        ("put i0+2 > 1.s0+2; signal 1; signal 1", "wait 0; copy s0 > o0 | wait 0; copy s1 > o1"),
        (
            "put:port i0 > 1.s0; barrier 0 2 | barrier 0 2; pws:port i1 > 1.s1 | sem_release 0 | sem_release 0 | sem_acquire 0; sem_acquire 0",
            "wait:port 0; copy s0+2 > o0+2",
        ),
        (
            "pipeline 64 2 {sem_acquire 1, put i0+2 > 1.s0+2, signal 1, sem_release 1}",
            "pipeline 64 2 {wait 0, copy s0+2 > o0+2}",
        ),
    ] {
        load(&broadcast(zero, one)).unwrap_or_else(|error| panic!("{zero} and {one}: {error}"));
    }
}

#[test]
fn a_refusal_names_the_op_and_the_cause() {
    let (put, copy) = ("put i0+2 > 1.s0+2; signal 1", "wait 0; copy s0+2 > o0+2");
    for (zero, one, place, cause) in [
        ("put i0+2 > 1.s7+2", "", "rank 0, block 0, op 0 (put)", "out of bounds"),
        ("put i0+2 > 1.s0", "", "rank 0, block 0, op 0 (put)", "differ in size"),
        ("nop; signal 2", "", "rank 0, block 0, op 1 (signal)", "no memory channel 2"),
        ("put i0 > 2.s0", "", "rank 0, block 0, op 0 (put)", "no remote memory buffer 8"),
        ("put i0 > s0", "", "rank 0, block 0, op 0 (put)", "buffer_id"),
        (put, "| sem_acquire 2", "rank 1, block 1, op 0 (sem_acquire)", "no semaphore 2"),
        ("glre i0 > o0", "", "rank 0, block 0, op 0", "unknown op \"glre\""),
        ("signal:radio 1", "", "rank 0, block 0, op 0 (signal)", "unknown channel type"),
        ("get:port 1.i0 > s0", "", "rank 0, block 0, op 0 (get)", "port"),
        ("copy/2/2 i0 > s0", "", "rank 0, block 0, op 0 (copy)", "tbg_size"),
        ("pipeline 64 1 {nop, cpkt i0 > s0}", "", "rank 0, block 0, op 0.1 (cpkt)", "in a pipeline"),
        ("cpkt i0 > o0", "", "rank 0, block 0, op 0 (cpkt)", "packets live in scratch"),
        ("cpkt i0 > s1; copy i0 > s3", "", "rank 0, block 0, op 1 (copy)", "overlaps packet chunk 1"),
        (put, "copy s0+2 > o0+2", "rank 0, block 0, op 1 (signal)", "unmatched signal"),
        ("put i0+2 > 1.s0+2", copy, "rank 1, block 0, op 0 (wait)", "deadlock on an unmatched wait"),
        (
            put,
            "sem_acquire 1; wait 0; copy s0+2 > o0+2",
            "rank 1, block 0, op 0 (sem_acquire)",
            "unmatched wait",
        ),
        ("wait 1; signal 1", "wait 0; signal 0", "rank 0, block 0, op 0 (wait)", "deadlock"),
        ("barrier 0 3 | barrier 0 3", "", "rank 0, block 0, op 0 (barrier)", "too few blocks"),
        ("barrier 0 2 | barrier 0 3", "", "rank 0, block 1, op 0 (barrier)", "for 2 elsewhere"),
        (
            "barrier 0 2 | barrier 0 2 | barrier 0 2 | barrier 0 2",
            "",
            "rank 0, block 2, op 0 (barrier)",
            "more blocks",
        ),
        ("ppkt i0 > 1.s0", "upkt s0+2 > o0+2", "rank 1, block 0, op 0 (upkt)", "never written"),
        ("ppkt i0 > 1.s0; ppkt i1 > 1.s0", "", "rank 0, block 0, op 1 (ppkt)", "one value"),
        (put, "copy s0+2 > o0+2; wait 0", "rank 1, block 0, op 0 (copy)", "race"),
        ("signal 1; put i0+2 > 1.s0+2", copy, "rank 0, block 0, op 1 (put)", "race"),
        (put, "wait 0 | nop; nop; nop; copy s0+2 > o0+2", "rank 1, block 1, op 3 (copy)", "race"),
        ("put:port i0+2 > 1.s0+2; signal 1", copy, "rank 0, block 0, op 0 (put)", "race"),
        (
            "copy i0 > s0; put:port s0 > 1.o0; copy i1 > s0; put s0 > 1.o1",
            "",
            "rank 0, block 0, op 2 (copy)",
            "race",
        ),
        (
            "cpkt i0+2 > s0+2 | nop; ppkt:port s0+2 > 1.s0+2",
            "upkt s0+2 > o0+2",
            "rank 0, block 1, op 1 (ppkt)",
            "race",
        ),
        (
            "put i0 > 1.s0; signal 1 | put i1 > 1.s1; signal 1",
            "wait 0; copy s0 > o0; wait 0; copy s1 > o1",
            "rank 1, block 0, op 1 (copy)",
            "race",
        ),
        (
            "put i0 > 1.s0; signal 1; put i1 > 1.s1; signal 1",
            "wait 0; copy s0 > o0 | wait 0; copy s1 > o1",
            "rank 1, block 1, op 1 (copy)",
            "race",
        ),
        ("copy i0+2 > s0+2; copy s0+2 > s1+2", "", "rank 0, block 0, op 1 (copy)", "overlap"),
        (put, "wait 0; copy s1+2 > o0+2", "rank 1, block 0, op 1 (copy)", "never written"),
        (
            put,
            "wait 0; copy s0 > o1; copy s1 > o0",
            "rank 1, block 0, op 2 (copy)",
            "ends as chunk 1 of rank 0's input",
        ),
        (put, "wait 0; copy/0/2 s0+2 > o0+2", "rank 1", "chunk 1 of rank 1's output is never written"),
        (
            "sem_acquire 1; sem_release 0; sem_release 1 | sem_acquire 1; sem_acquire 0; sem_release 1",
            "",
            "rank 0, block 0, op 0",
            "may take first",
        ),
        // These are right as long as one round does it all.
        (
            "pipeline 1024 2 {put i0+2 > 1.s0+2, signal 1}",
            "pipeline 1008 2 {wait 0}; copy s0+2 > o0+2",
            "rank 1, block 0, op 0.0 (wait)",
            "several rounds",
        ),
        (
            "pipeline 64 1 {put i0+2 > 1.s0+2}; signal 1",
            copy,
            "rank 1, block 0, op 1 (copy)",
            "several rounds",
        ),
        (
            "pipeline 64 2 {put i0+2 > 1.s0+2, signal 1}",
            copy,
            "rank 0, block 0, op 0.1 (signal)",
            "several rounds",
        ),
    ] {
        refused(&broadcast(zero, one), &[place, cause]);
    }
}

#[test]
fn a_pipeline_is_checked_only_at_sizes_that_the_plan_is_for() {
    let mut plan = broadcast("pipeline 64 2 {put i0+2 > 1.s0+2, signal 1}", "wait 0; copy s0+2 > o0+2");
    plan["max_message_size"] = json!(64);
    load(&plan).unwrap();
    plan["max_message_size"] = json!(96);
    refused(&plan, &["several rounds"]);
}

#[test]
fn a_plan_must_compute_what_it_declares() {
    let swap = |rank: usize, sum: &str| format!("put i0 > {0}.s0; signal {0}; wait {0}; {sum}", 1 - rank);
    let plan = |collective, sum| written(collective, [1, 1], &[&swap(0, "re i0 s0 > o0"), &swap(1, sum)]);
    load(&plan("allreduce", "re s0 i0 > o0")).unwrap();
    for sum in ["copy s0 > o0", "re s0 s0 > o0", "re i0 s0 i0 > o0"] {
        refused(&plan("All_Reduce", sum), &["rank 1, block 0, op 3", "does not compute its allreduce"]);
        load(&plan("anything", sum)).unwrap();
    }
    for collective in ["broadcast", "sendrecv"] {
        refused(&plan(collective, "copy s0 > o0"), &["rank 0, block 0, op 3 (re)", collective]);
    }
    for collective in ["alltoall", "allgather", "reducescatter"] {
        refused(&plan(collective, "copy s0 > o0"), &["1 input and 1 output chunks", collective]);
    }
    let pairs = load(&plan("anything", "re s0 s0 > o0")).unwrap().inspect(1, 10).unwrap().pairs;
    assert_eq!(
        Vec::from_iter(pairs.iter().map(|pair| [pair.source, pair.destination, pair.times])),
        [[0, 1, 2], [1, 0, 1]]
    );
}

#[test]
fn damaged_json_is_refused() {
    let plan = broadcast("put i0+2 > 1.s0+2; signal 1", "wait 0; copy s0+2 > o0+2");
    let text = serde_json::to_string_pretty(&plan).unwrap();
    (0..text.len())
        .step_by(7)
        .for_each(|len| assert_refused(Plan::from_json(&text[..len]), ErrorKind::Invalid, &["JSON"]));
    let line = text.lines().position(|line| line.contains("\"size\": 2")).unwrap() + 1;
    let wrong = Plan::from_json(&text.replacen("\"size\": 2", "\"size\": -2", 1));
    assert_refused(
        wrong,
        ErrorKind::Invalid,
        &["rank 0, block 0, op 0", "whole number", &format!("line {line} ")],
    );

    let nested = |open: &str, close: &str| open.repeat(200_000) + "1" + &close.repeat(200_000);
    for deep in [nested("[", "]"), nested("{\"name\": \"pipeline\", \"ops\": [", "]}"), "[".repeat(200_000)] {
        for key in ["\"gpus\": [", "\"ops\": [", "\"threadblocks\": [", "\"src_buff\": ["] {
            assert_refused(
                Plan::from_json(&text.replacen(key, &format!("{key}{deep},"), 1)),
                ErrorKind::Invalid,
                &[],
            );
        }
        let pair = format!(
            r#"{{"name": "", "collective": "alltoallv", "ranks": 1, "pairs": [{{"size": {deep}}}]}}"#
        );
        assert_refused(Plan::from_json(&pair), ErrorKind::Invalid, &[]);
    }
    let typed = format!(
        "\u{feff}{}",
        text.replace('\n', "\r\n").replace("\"put\"", "\"PUT\"").replace("\"size\": 2", "\"size\": 2.0")
    );
    assert_eq!(Plan::from_json(&typed).unwrap().inspect(1, 9), load(&plan).unwrap().inspect(1, 9));
}

#[test]
fn a_plan_past_a_limit_is_refused() {
    let large = |plan: Value| refused(&plan, &["too large", "limit of"]);
    large(written("other", [1 << 40, 1], &[""]));
    large(written("other", [1 << 22, 1 << 22], &["", ""]));
    large(written("other", [1 << 21, 1 << 21], &[&"copy i0+2097152 > o0+2097152;".repeat(5)]));
    large(written("other", [1, 1], &["copy/0/4099 i0 > o0; copy/0/4111 i0 > o0"]));
    large(written("other", [1, 1], &["pipeline 1 1 {signal 0, wait 0}; pipeline 1000000000000 1 {nop}"]));
    large(json!({"name": "", "collective": "alltoallv", "algorithm": "bruck", "ranks": u64::MAX}));
    assert_refused(Plan::from_json(&"{,".repeat(9 << 20)), ErrorKind::Invalid, &["too large", "JSON values"]);

    let path = std::env::temp_dir().join(format!("rankweave-{}.json", std::process::id()));
    std::fs::File::create(&path).unwrap().set_len(1 << 33).unwrap();
    let outcome = Plan::load(&path);
    std::fs::remove_file(path).unwrap();
    assert_refused(outcome, ErrorKind::Invalid, &["too large", "256"]);
}
