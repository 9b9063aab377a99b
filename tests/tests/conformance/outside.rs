//! The crate in `tests/outside`, which depends on nothing but ringcall and tokio.
//!
//! It is in `full` because it builds ringcall once more.

mod full {
    use std::fs;
    use std::path::Path;
    use std::process::{Command, Stdio};

    #[test]
    fn a_crate_outside_the_workspace_serves_a_trait_and_a_proto_file() {
        let package = Path::new(env!("CARGO_MANIFEST_DIR"));
        let outside = package.join("outside");
        // With the workspace's versions and target folder, little needs building.
        fs::copy(package.join("../Cargo.lock"), outside.join("Cargo.lock")).unwrap();
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();

        let output_of = |program| {
            let run = Command::new(env!("CARGO"))
                .args(["run", "--quiet", "--offline", "--bin", program])
                .current_dir(&outside)
                .env("CARGO_TARGET_DIR", target)
                .stderr(Stdio::inherit())
                .output()
                .unwrap();
            assert!(run.status.success(), "{program}: {}", run.status);
            String::from_utf8(run.stdout).unwrap()
        };
        let stored = "a = Some(b\"1\")\nkey a\nkey ab\nremoved 1\na = None\n";
        assert_eq!(output_of("store"), stored);
        assert_eq!(output_of("greeter"), "Hello, a!\n");
    }
}
