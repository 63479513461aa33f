//! Replays the fuzz targets' seeds and everything that fuzzing has found.

#[path = "../../fuzz/targets/mod.rs"]
mod targets;

use std::{fs, path::Path};

#[test]
fn no_kept_input_causes_a_panic_a_hang_or_a_wrong_byte() {
    let inputs = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/inputs");
    for (name, target) in targets::ALL {
        for file in fs::read_dir(inputs.join(name)).unwrap() {
            let path = file.unwrap().path();
            println!("{}", path.display());
            target(&fs::read(path).unwrap());
        }
    }
}
