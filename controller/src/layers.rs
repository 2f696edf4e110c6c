//! Holds the modules to one order, so that none calls back into one that uses it.

use std::{fs, path::Path};

/// Each may use those before it.
const ORDER: &str = "error ids notice streams spec budget settings sweep link files backend images pool \
    sandboxes checkpoints run fleet host service server mcp cli";

fn source_of(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .map(|entry| source_of(&entry.unwrap().path()))
            .collect(),
        Err(_) => fs::read_to_string(path).unwrap_or_default(),
    }
}

/// The first word of each path that starts at the crate's root, also in `crate::{a::b, c}`.
fn used_by(source: &str) -> Vec<String> {
    let code: Vec<&str> = source
        .lines()
        .filter(|line| !line.trim().starts_with("//"))
        .collect();
    let mut used = Vec::new();
    for after in code.concat().split("crate::").skip(1) {
        let mut depth = 0;
        let mut outermost = String::new();
        for letter in after.chars() {
            match letter {
                '{' => depth += 1,
                '}' if depth > 1 => depth -= 1,
                '}' => break,
                _ if depth == 0 && !letter.is_alphanumeric() => break,
                _ if depth <= 1 => outermost.push(letter),
                _ => {}
            }
        }
        used.extend(
            outermost
                .split(',')
                .filter_map(|path| path.trim().split("::").next())
                .map(String::from),
        );
    }
    used
}

#[test]
fn no_module_uses_a_later_one() {
    assert_eq!(
        used_by("use crate::{a::{b, c}, d};\n// crate::e\ncrate::f::g()"),
        ["a", "d", "f"]
    );
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let order: Vec<&str> = ORDER.split_whitespace().collect();
    for entry in fs::read_dir(root).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if ["lib", "main", "layers"].contains(&module) {
            continue;
        }
        let place = order.iter().position(|name| *name == module).expect(module);
        for used in used_by(&source_of(&path)) {
            assert!(
                !order[place + 1..].contains(&used.as_str()),
                "{module} uses {used}"
            );
        }
    }
}
