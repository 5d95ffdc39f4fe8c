//! What a rank reads as it joins: what its launcher or folder holds, and the layout of the job.
#![no_main]

#[path = "../../src/job/bootstrap/hostile.rs"]
mod hostile;
#[path = "../../src/job/bootstrap/parse.rs"]
mod parse;
#[path = "../../src/job/collective/runs.rs"]
mod runs;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = hostile::play(bytes);
    let blocks = bytemuck::pod_collect_to_vec(bytes);
    let from_runs = runs::blocks_of(&[&[[0; 2]], &bytemuck::pod_collect_to_vec(bytes)[..]].concat());
    for blocks in [&blocks, &from_runs[1..]] {
        let hosts = runs::hosts_of(blocks, 12).unwrap_or_default();
        assert!(hosts.iter().enumerate().all(|(rank, &host)| host as usize <= rank));
    }
});
