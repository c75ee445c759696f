//! Imports point one way, in the order of the Architecture table in `docs/design.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A file's module path, such as `["engine", "word"]`. The crate root's is empty.
type Module = Vec<String>;

/// Reads every file under `directory`, except the stall test's.
fn read_sources(directory: &Path, parent: &Module, sources: &mut BTreeMap<Module, String>) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut module = parent.clone();
        if !["lib", "mod"].contains(&name) {
            module.push(name.to_owned());
        }
        if path.is_dir() && name != "stalls" {
            read_sources(&path, &module, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.insert(module, fs::read_to_string(&path).unwrap());
        }
    }
}

/// The module path that a line of `module` imports from, as far as its first brace.
fn imported_path(module: &Module, line: &str) -> Option<Module> {
    let (visibility, path) = line.trim().split_once("use ")?;
    if !visibility.is_empty() && !visibility.starts_with("pub") {
        return None;
    }
    let mut target = module.clone();
    for segment in path.split([' ', ';', '{']).next()?.split("::") {
        match segment {
            "crate" => target.clear(),
            "super" => _ = target.pop(),
            "self" => {}
            "stalls" => return None,
            name => target.push(name.to_owned()),
        }
    }
    Some(target)
}

/// The files that each file imports. A path into another crate resolves to the file itself.
fn imports() -> BTreeMap<Module, BTreeSet<Module>> {
    let mut sources = BTreeMap::new();
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    read_sources(&src, &Module::new(), &mut sources);
    let file_of = |mut path: Module| {
        while !sources.contains_key(&path) {
            path.pop();
        }
        path
    };
    let imports_of = |(module, text): (&Module, &String)| {
        let lines = text.lines().take_while(|line| *line != "mod tests {");
        let files = lines.filter_map(|line| imported_path(module, line).map(file_of));
        (
            module.clone(),
            files.filter(|file| file != module).collect(),
        )
    };
    sources.iter().map(imports_of).collect()
}

/// The row of the Architecture table that names the top-level module. The crate root comes last.
fn row(module: &Module) -> usize {
    let Some(name) = module.first() else {
        return usize::MAX;
    };
    include_str!("../docs/design.md")
        .lines()
        .skip_while(|line| *line != "## Architecture")
        .skip(1)
        .take_while(|line| !line.starts_with("## "))
        .filter_map(|line| line.split('|').nth(1))
        .position(|modules| modules.contains(&format!("`{name}`")))
        .unwrap_or_else(|| panic!("add `{name}` to the Architecture table in docs/design.md"))
}

#[test]
fn no_module_imports_from_a_later_row() {
    for (module, files) in imports() {
        for file in files {
            assert!(row(&file) <= row(&module), "{module:?} imports {file:?}");
        }
    }
}

#[test]
fn no_files_import_each_other_even_by_way_of_others() {
    let imports = imports();
    for (module, files) in &imports {
        let (mut reached, mut next) = (BTreeSet::new(), Vec::from_iter(files));
        while let Some(file) = next.pop() {
            assert!(
                !imports[file].contains(module),
                "{file:?} imports {module:?}, which depends on it"
            );
            if reached.insert(file) {
                next.extend(&imports[file]);
            }
        }
    }
}
