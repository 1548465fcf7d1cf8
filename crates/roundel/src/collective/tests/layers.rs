//! The order of the modules, which the compiler does not enforce.

use std::fs;
use std::path::Path;

#[test]
#[cfg_attr(miri, ignore)]
fn each_module_uses_only_those_below_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/collective");
    let declared = fs::read_to_string(root.join("mod.rs")).unwrap();
    let name = |line| {
        str::strip_suffix(line, ';')?
            .split_once("mod ")
            .map(|it| it.1)
    };
    let layers: Vec<_> = declared
        .lines()
        .filter_map(name)
        .filter(|&name| name != "tests")
        .collect();
    assert_eq!(layers.len(), 9);
    for (depth, layer) in layers.iter().enumerate() {
        for file in fs::read_dir(root.join(layer))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|it| it.is_file())
        {
            let source = fs::read_to_string(&file).unwrap();
            let code = || {
                source
                    .lines()
                    .filter(|line| !line.trim_start().starts_with("//"))
            };
            let mut ways = vec!["collective::"];
            ways.extend(file.ends_with("mod.rs").then_some("super::"));
            let uses = |name: &str| {
                code().any(|line| {
                    ways.iter()
                        .any(|way| line.contains(&format!("{way}{name}::")))
                })
            };
            assert_eq!(
                layers[..depth].iter().find(|name| uses(name)),
                None,
                "in {file:?}"
            );
            assert!(
                depth == 0 || !code().any(|line| line.contains("crate::Communicator")),
                "in {file:?}"
            );
        }
    }
}
