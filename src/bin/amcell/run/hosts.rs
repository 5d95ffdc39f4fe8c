//! Lists of hosts as people write them for `mpirun`, and how many ranks each host gets.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use crate::Result;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Each host with its slots, in the order of their first mentions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hosts(pub Vec<(String, u64)>);

impl Hosts {
    /// A host that is named again has the slots of both mentions.
    fn of(entries: impl Iterator<Item = Result<(String, u64), String>>) -> Result<Self, String> {
        let mut hosts = Vec::new();
        let mut places = HashMap::new();
        for entry in entries {
            let (name, slots) = entry?;
            let place = *places.entry(name.clone()).or_insert_with(|| {
                hosts.push((name, 0));
                hosts.len() - 1
            });
            hosts[place].1 += slots;
        }
        hosts.retain(|host| host.1 > 0);
        if hosts.is_empty() {
            Err("it names no host that has a slot".into())
        } else {
            Ok(Self(hosts))
        }
    }

    /// Reads `a,b:4`.
    pub fn of_list(list: &str) -> Result<Self, String> {
        Self::of(list.split(',').filter(|it| !it.trim().is_empty()).map(entry))
    }

    pub fn of_file(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|it| it.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        let hosts = match read {
            Ok(length) if length as u64 > MAX_FILE_BYTES => Err("it has over 16 MiB".into()),
            Ok(_) => Self::of_text(&encoding_rs::UTF_8.decode(&bytes).0),
            Err(error) => Err(error.to_string()),
        };
        Ok(hosts.map_err(|why| format!("cannot use the host file {}: {why}", path.display()))?)
    }

    pub fn of_text(text: &str) -> Result<Self, String> {
        let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default()).zip(1..);
        let lines = lines.filter(|(line, _)| !line.trim().is_empty());
        Self::of(
            lines.map(|(line, number)| entry(line).map_err(|why| format!("line {number}: {why}"))),
        )
    }

    /// Those of this file's hosts that are `chosen`, as `mpirun` has it when it is given both.
    pub fn only(mut self, chosen: &Self) -> Result<Self> {
        let slots: HashMap<_, _> = self.0.drain(..).collect();
        for (name, _) in &chosen.0 {
            self.0.push((
                name.clone(),
                *slots.get(name).ok_or(format!("the host file lacks {name}"))?,
            ));
        }
        Ok(self)
    }

    pub fn slots(&self) -> u64 {
        self.0.iter().map(|host| host.1).sum()
    }

    pub fn are_all_local(&self) -> bool {
        self.0.iter().all(|(name, _)| ["localhost", "127.0.0.1"].contains(&&**name))
    }

    /// Gives each host its number of `ranks`. Slots are filled in order, and again if there are too few.
    pub fn deal(mut self, ranks: u64) -> Self {
        let rounds = ranks / self.slots();
        let mut rest = ranks % self.slots();
        for (_, slots) in &mut self.0 {
            let extra = rest.min(*slots);
            *slots = rounds * *slots + extra;
            rest -= extra;
        }
        self.0.retain(|host| host.1 > 0);
        self
    }
}

/// Reads `host`, `host:4` or `host slots=4`.
fn entry(text: &str) -> Result<(String, u64), String> {
    let tight = Vec::from_iter(text.split_inclusive(['=', ':']).map(str::trim)).concat();
    let tight = tight.replace(" =", "=").replace(" :", ":");
    let mut words = tight.split_whitespace();
    let first = words.next().unwrap_or_default();
    let (name, mut slots) = first.split_once(':').map_or((first, None), |it| (it.0, Some(it.1)));
    let mut most = None;
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or_default();
        match &*key.to_lowercase() {
            "slots" | "slot" | "cpu" | "count" if slots.is_none() => slots = Some(value),
            "max_slots" | "max-slots" => most = Some(value),
            _ => {
                return Err(format!(
                    "{word:?} is not understood; write HOST, HOST:4 or HOST slots=4"
                ));
            }
        }
    }
    // The name goes to ssh, which would take one that starts with a hyphen for an option.
    let is_fit = |letter: char| letter.is_ascii_alphanumeric() || "._-@".contains(letter);
    if name.is_empty() || name.starts_with('-') || !name.chars().all(is_fit) {
        return Err(format!("{name:?} is no host's name or IPv4 address"));
    }
    let slots = slots.or(most).unwrap_or("1");
    let count = slots.parse::<u32>().map_err(|_| format!("{slots:?} is not a number of slots"))?;
    Ok((name.into(), count.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(hosts: &Hosts) -> String {
        Vec::from_iter(hosts.0.iter().map(|(name, slots)| format!("{name}:{slots}"))).join(",")
    }

    #[test]
    fn hosts_are_read_as_people_write_them() {
        let file = "# rack 1\r\n\r\na:4 # big\r\n\tb  Slots = 2 max-slots=9\nc\nme@d max_slots=3\nc\ne slots=0";
        assert_eq!(text(&Hosts::of_text(file).unwrap()), "a:4,b:2,c:2,me@d:3");
        assert_eq!(text(&Hosts::of_list("a, b:3,a,").unwrap()), "a:2,b:3");
        for (bad, why) in [
            ("a\nb slots=many", "line 2: \"many\""),
            ("a b", "\"b\" is not understood"),
            ("a:2 slots=3", "not understood"),
            ("-oProxyCommand=x", "no host's name"),
            ("a;b", "no host's name"),
            ("# none", "names no host"),
        ] {
            assert!(Hosts::of_text(bad).unwrap_err().contains(why), "{bad}");
        }
    }

    #[test]
    fn ranks_fill_the_slots_in_order() {
        let dealt = |ranks| text(&Hosts::of_list("a:2,b,c:2").unwrap().deal(ranks));
        assert_eq!([1, 3, 5, 8].map(dealt), ["a:1", "a:2,b:1", "a:2,b:1,c:2", "a:4,b:2,c:2"]);
    }
}
