//! A launcher and a rendezvous folder that say anything.
//!
//! The seeded test and `tests/fuzz/launch.rs` both run [`play`].

use super::parse;

/// Looks up each rank of a job in which `bytes` are all that the launcher or the folder holds. Returns whether
/// all were found.
pub fn play(bytes: &[u8]) -> bool {
    let Some((&choice, bytes)) = bytes.split_first() else { return false };
    let size = 1 + usize::from(choice % 4);
    let text = String::from_utf8_lossy(bytes);
    let rank = usize::from(choice >> 2) % size;
    let words: Option<Vec<String>> = if choice < 128 {
        assert!(!parse::has_own_line(&text, rank, 1) || text.lines().count() > rank);
        parse::folder_words(&text, size).ok()
    } else {
        let mut lines = text.split_inclusive('\n');
        let value = |_| {
            let line = format!("cmd=get_result {}", lines.next()?.replacen("1 ", "value=", 1));
            parse::pmi_answer(&line, "get", "get_result").ok()?.remove("value")
        };
        (0..size).map(value).collect()
    };
    let Some(words) = words else { return false };
    words.iter().all(|theirs| {
        let found = parse::whereabouts(theirs);
        found.inspect(|(_, _, ips)| assert_eq!(ips.len(), theirs.matches(',').count())).is_ok()
    })
}

#[test]
fn no_launcher_or_folder_breaks_a_join() {
    let lines = [
        "1 a/7,10.0.0.1\n",
        "1 b/8,10.0.0.2,fd00::2\n",
        "2 a/9\n",
        "1 c/70000,\n",
        "1 c rc=1 msg=é\n",
        "1 ",
        "\n",
    ];
    let joined = (0..5000).filter(|&seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let text = String::from_iter((0..rng.u8(1..5)).map(|_| lines[rng.usize(..lines.len())]));
        play(&[&[rng.u8(..)], text.as_bytes()].concat())
    });
    assert!(joined.count() > 50);
}
