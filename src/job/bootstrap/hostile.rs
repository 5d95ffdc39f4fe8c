//! A launcher and a rendezvous folder that say anything.
//!
//! The seeded test and `tests/fuzz/launch.rs` both run [`play`].

use super::parse;

/// Joins a job in which `bytes` are all that the launcher or the folder holds. A zero byte ends the round
/// of hosts, and the rest is the round of addresses. Returns whether the other ranks were found.
pub fn play(bytes: &[u8]) -> bool {
    let Some((&choice, bytes)) = bytes.split_first() else { return false };
    let (size, text) = (1 + usize::from(choice % 4), String::from_utf8_lossy(bytes));
    let rank = usize::from(choice >> 2) % size;
    let words = |round: &str| {
        if choice < 128 {
            assert!(!parse::has_own_line(round, rank, 1) || round.lines().count() > rank);
            return parse::folder_words(round, size).ok();
        }
        let mut lines = round.split_inclusive('\n');
        let value = |_| {
            let line = format!("cmd=get_result {}", lines.next()?.replacen("1 ", "value=", 1));
            parse::pmi_answer(&line, "get", "get_result").ok()?.remove("value")
        };
        (0..size).map(value).collect()
    };
    let (first, second) = text.split_once('\0').unwrap_or((&text, ""));
    let Some((hosts, offers)) = words(first).zip(words(second)) else { return false };
    let found = parse::addresses(&parse::hosts(&hosts).0, &offers, rank);
    let is_usable = |addresses: &Vec<_>| (1..=parse::MAX_ADDRESSES).contains(&addresses.len());
    found.inspect(|all| assert!(all.len() == size && all.iter().all(is_usable))).is_ok()
}

#[test]
fn no_launcher_or_folder_breaks_a_join() {
    let hosts = ["1 a/true/00\n", "1 b/false/\n", "2 a\n", "1 c rc=1 msg=é\n", "1 "];
    let offers = ["1 7,10.0.0.1\n", "1 8,10.0.0.2,fd00::2\n", "1 9\n", "1 70000,\n", "\n"];
    let joined = (0..5000).filter(|&seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let rounds = [hosts, offers]
            .map(|lines| String::from_iter((0..rng.u8(1..5)).map(|_| lines[rng.usize(..5)])));
        play(&[&[rng.u8(..)], rounds.join("\0").as_bytes()].concat())
    });
    assert!(joined.count() > 50);
}
