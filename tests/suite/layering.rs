//! The library's modules depend on each other in one direction, as `docs/architecture.md` shows.

use std::path::Path;

use crate::guarantees::read_all;

/// These know nothing of endpoints, and any layer may use them.
const UTILITIES: &str = "unwind fork random resolve logging mapping";
/// Each may use only those before it.
const CORE: &str = "time unwind fork random resolve thread logging locator mapping account borrowed pool peer key wire \
                    counters record route proto io runtime sim endpoint";
/// All that a layer may use besides those and the crate's root.
const LAYERS: [(&str, &str); 5] = [
    ("publish", "cell"),
    ("rpc", "cell sim"),
    ("transfer", "cell"),
    ("job", "cell sim transfer"),
    ("splitc", "cell job"),
];

/// Asserts that the code of `module` names no other module than those `allowed`.
fn check(module: &str, allowed: &[&str]) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module);
    let mut text = std::fs::read_to_string(path.with_extension("rs")).unwrap_or_default();
    if text.is_empty() {
        read_all(&path, &mut text);
    }
    let is_module = |name: &&str| {
        CORE.split(' ').chain(LAYERS.map(|(layer, _)| layer)).any(|module| module == *name)
    };
    for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
        let names = line.split("crate::").skip(1).filter_map(|rest| {
            rest.trim_start_matches('{')
                .split(|it: char| !it.is_ascii_lowercase() && it != '_')
                .next()
        });
        for name in names.filter(is_module) {
            assert!(name == module || allowed.contains(&name), "{module} uses {name}: {line}");
        }
    }
}

#[test]
fn the_core_depends_one_way_and_the_layers_use_only_the_public_api() {
    let core = Vec::from_iter(CORE.split(' '));
    core.iter().enumerate().for_each(|(index, module)| check(module, &core[..index]));
    for (layer, allowed) in LAYERS {
        check(layer, &Vec::from_iter(allowed.split(' ').chain(UTILITIES.split(' '))));
    }
}
