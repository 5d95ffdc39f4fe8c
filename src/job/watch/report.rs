//! The words of a report on where a job's ranks are.

use std::collections::HashMap;
use std::panic::Location;

/// A line names no more of the ranks that are waited for.
const MAX_AWAITED: usize = 8;

pub(super) fn place(what: &str, tag: Option<u32>, site: Option<&Location<'_>>) -> String {
    let tag = tag.map(|tag| format!(" with tag {tag}")).unwrap_or_default();
    let site = site.map(|site| format!(" at {}:{}", site.file(), site.line())).unwrap_or_default();
    format!("in {what}{tag}{site}")
}

/// Makes one line of all ranks that say the same. Each has its words, and the rank that it waits for.
pub(super) fn fold<'a>(
    headline: &str,
    ranks: impl Iterator<Item = (&'a str, Option<usize>)>,
) -> String {
    let mut places = HashMap::new();
    let mut lines = Vec::<(_, Vec<_>, Vec<_>)>::new();
    for (rank, (words, awaited)) in ranks.enumerate() {
        let place = *places.entry((words, awaited.is_some())).or_insert_with(|| {
            lines.push((words, Vec::new(), Vec::new()));
            lines.len() - 1
        });
        lines[place].1.push(rank);
        lines[place].2.extend(awaited);
    }
    let line = |(words, ranks, awaited): &(_, Vec<_>, Vec<_>)| {
        format!("  {}: {words}{}\n", name(ranks), waiting_for(awaited))
    };
    format!("{headline}:\n{}", String::from_iter(lines.iter().map(line)))
}

fn name(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, Vec::from_iter(runs).join(", "))
}

fn waiting_for(awaited: &[usize]) -> String {
    match awaited.first() {
        None => String::new(),
        Some(first) if awaited.iter().all(|rank| rank == first) => format!(", for rank {first}"),
        Some(_) => {
            let named = Vec::from_iter(awaited.iter().take(MAX_AWAITED).map(usize::to_string));
            let rest = if awaited.len() > MAX_AWAITED { ", ..." } else { "" };
            format!(", for ranks {}{rest} respectively", named.join(", "))
        }
    }
}
