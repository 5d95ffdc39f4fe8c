//! The machine that a benchmark runs on.

use serde_json::{Value, json};

/// The CPUs that this process may use.
pub struct Cpus(Vec<usize>);

impl Cpus {
    pub fn allowed() -> Self {
        Self(core_affinity::get_core_ids().into_iter().flatten().map(|core| core.id).collect())
    }

    /// The CPU of the `index`-th process. They share if there are too few.
    pub fn of(&self, index: usize) -> usize {
        index.checked_rem(self.0.len()).map_or(0, |index| self.0[index])
    }

    pub fn pin(&self, index: usize) {
        core_affinity::set_for_current(core_affinity::CoreId { id: self.of(index) });
    }

    /// Adds what is known of the machine to the object `facts`.
    pub fn describe(&self, mut facts: Value) -> Value {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let cpuinfo = read("/proc/cpuinfo");
        let model =
            cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        facts["cpu"] = json!(model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()));
        facts["cpus_allowed"] = json!(self.0.len());
        facts["os"] = json!(std::env::consts::OS);
        facts["kernel"] = json!(read("/proc/sys/kernel/osrelease").trim());
        facts
    }
}
