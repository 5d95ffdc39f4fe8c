//! Finding every process that the ranks have started.

use std::collections::HashMap;

use super::sys;

/// This process's live descendants, but for daemons, which have left its session.
pub fn descendants() -> Vec<i32> {
    let read = |name: &str| {
        let status = std::fs::read(format!("/proc/{name}/stat")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let fields = Vec::from_iter(status.rsplit_once(") ")?.1.split(' ').take(4));
        let [state, parent, _, session] = fields[..] else { return None };
        Some((parent.parse::<i32>().ok()?, session.parse::<i32>().ok()?)).filter(|_| state != "Z")
    };
    let mut children = HashMap::<_, Vec<i32>>::new();
    let session = read("self").map(|it| it.1);
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Ok(id) = name.parse()
            && let Some((parent, _)) = read(&name).filter(|it| Some(it.1) == session)
        {
            children.entry(parent).or_default().push(id);
        }
    }
    let mut found = vec![std::process::id() as i32];
    let mut visited = 0;
    while let Some(parent) = found.get(visited) {
        found.extend(children.remove(parent).unwrap_or_default());
        visited += 1;
    }
    found.split_off(1)
}

/// Whether a process is dumping core, or is giving its memory back as it exits.
pub fn is_dying(id: i32) -> bool {
    /// `PF_EXITING` and `PF_DUMPCORE`, in the kernel's flags for a task.
    const FLAGS: u32 = 0x4 | 0x200;
    let read = |name| std::fs::read(format!("/proc/{id}/{name}")).unwrap_or_default();
    let stat = read("stat");
    let status = read("status");
    let stat = String::from_utf8_lossy(&stat);
    let flags = stat.rsplit_once(") ").and_then(|it| it.1.split(' ').nth(6)?.parse::<u32>().ok());
    // The flags are those of the first thread, which need not be the one that dumps.
    flags.is_some_and(|it| it & FLAGS != 0)
        || String::from_utf8_lossy(&status).contains("CoreDumping:\t1")
}

/// Kills all descendants but the `spared`, even those that start meanwhile. It gives up on a process
/// that does not die.
pub fn kill_descendants(spared: &[i32]) {
    for _ in 0..100 {
        let left = Vec::from_iter(descendants().into_iter().filter(|id| !spared.contains(id)));
        if left.is_empty() {
            return;
        }
        left.into_iter().for_each(|id| sys::kill(id, libc::SIGKILL));
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
}
