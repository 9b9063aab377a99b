//! Schemas that protoc accepts, and editions. What must also compile is in proto/awkward.

use std::fs;

use prost::Message;
use prost_types::FileDescriptorSet;

use crate::{ECHO, Project, error_of, generated};

const AWKWARD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../proto/awkward");

#[test]
fn a_package_that_is_not_imported_captures_no_name_in_any_order() {
    let project = Project::new(&[
        (
            "unit.proto",
            "package lab.base; import 'google/protobuf/descriptor.proto'; message Unit {}
            extend google.protobuf.FieldOptions { optional bool exact = 50000; }",
        ),
        ("other.proto", "package lab.tools.base;"),
        (
            "scale.proto",
            "package lab.tools.scale; import 'unit.proto';
            message Scale { optional base.Unit unit = 1 [(base.exact) = true]; }
            service Weigh { rpc Zero(base.Unit) returns (base.Unit); }",
        ),
    ]);
    for files in [
        ["other.proto", "scale.proto"],
        ["scale.proto", "other.proto"],
    ] {
        project.compile(project.builder(), &files).unwrap();
        assert!(
            project
                .output("lab.tools.scale.rs")
                .contains("<super::super::base::Unit>")
        );
    }
}

#[test]
fn public_imports_pass_names_along_a_chain_and_others_do_not() {
    let project = Project::new(&[
        ("a.proto", "message A {}"),
        ("b.proto", "import public 'a.proto';"),
        ("c.proto", "import public 'b.proto';"),
        (
            "d.proto",
            "import 'c.proto'; message D { optional A a = 1; }",
        ),
        (
            "e.proto",
            "import 'd.proto'; message E { optional A a = 1; }",
        ),
    ]);
    let set = project.path("set.bin");
    project
        .compile(
            project.builder().file_descriptor_set_path(&set),
            &["d.proto"],
        )
        .unwrap();
    let mut files = FileDescriptorSet::decode(&fs::read(set).unwrap()[..]).unwrap();
    assert_eq!(files.file[3].dependency, ["c.proto"]);
    files.file.reverse();
    project.builder().compile_fds(files).unwrap();
    let error = project
        .compile(project.builder(), &["e.proto"])
        .unwrap_err();
    assert!(error.starts_with("e.proto:1:40: "), "{error}");
}

#[test]
fn names_that_differ_only_by_an_underscore_are_both_kept() {
    let text =
        "syntax = 'proto3'; package a; message M { bytes username = 1; int32 user_name = 2; }";
    let code = generated("a.proto", text, |b| b);
    assert!(
        code.contains("pub username: ") && code.contains("pub user_name: i32"),
        "{code}"
    );
    let text = "package a; message M { optional bool line_1 = 1; optional bool line1 = 2; }";
    let code = generated("a.proto", text, |b| b);
    assert!(
        code.contains("pub line_1: ") && code.contains("pub line1: "),
        "{code}"
    );
}

#[test]
fn utf_16_and_a_comment_in_latin_1_change_nothing() {
    let clean = generated("a.proto", ECHO, |b| b);
    let units = format!("\u{feff}{ECHO}").encode_utf16().collect::<Vec<_>>();
    let project = Project::new(&[]);
    let compile = |bytes: Vec<u8>| {
        fs::write(project.path("a.proto"), bytes).unwrap();
        project
            .compile(project.builder(), &["a.proto"])
            .map(|()| project.output("a.rs"))
    };
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(
            compile(units.iter().copied().flat_map(unit).collect()).unwrap(),
            clean
        );
    }
    assert_eq!(
        compile([b"// \xa9 us\n\n", ECHO.as_bytes()].concat()).unwrap(),
        clean
    );
    let error =
        compile(b"message M { optional string s = 1 [default = '\xe9']; }".into()).unwrap_err();
    assert!(
        error.starts_with("a.proto:1:46: this is not UTF-8"),
        "{error}"
    );
}

#[test]
fn an_edition_gives_the_same_code_from_source_and_from_a_descriptor_set() {
    let project = Project::new(&[]);
    let set = project.path("set.bin");
    let builder = project.builder().file_descriptor_set_path(&set);
    builder
        .compile_protos(&["edition2024.proto"], &[AWKWARD])
        .unwrap();
    project
        .builder()
        .out_dir(project.path("out/set"))
        .compile_fds_file(&set)
        .unwrap();
    for name in ["awkward.editions.rs", "awkward.edition2024.rs"] {
        assert_eq!(project.output(&format!("set/{name}")), project.output(name));
    }
    let code = project.output("awkward.editions.rs");
    for field in [
        "explicit: ::core::option::Option<i32>",
        "implicit: i32",
        "needed: i32",
    ] {
        assert!(code.contains(field), "{code}");
    }

    let stripped = FileDescriptorSet::decode(&fs::read(&set).unwrap()[..]).unwrap();
    let error = project
        .builder()
        .compile_fds(stripped)
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("editions.proto") && error.contains("compile_fds_file"),
        "{error}"
    );
}

#[test]
fn what_cannot_be_honoured_is_an_error_at_its_place() {
    for (text, place, cause) in [
        ("edition = '2026';", "1:11", "use edition 2023 or 2024"),
        (
            "message M { int32 a = 1; Nope b = 2; }",
            "2:26",
            "'Nope' is not defined",
        ),
        (
            "message M { int32 a = 1; int32 b = ; }",
            "2:36",
            "expected an integer",
        ),
        (
            "message M { optional int32 a = 1; }",
            "2:13",
            "features.field_presence",
        ),
        (
            "message M { repeated int32 a = 1 [packed = true]; }",
            "2:13",
            "repeated_field_encoding",
        ),
        ("option features.speed = FAST;", "2:1", "features.speed"),
        (
            "option features.enum_type = ENUM_TYPE_UNKNOWN;",
            "2:1",
            "`features.enum_type`",
        ),
        (
            "message M { option features.field_presence = IMPLICIT; }",
            "2:1",
            "on a field",
        ),
        (
            "message M { int32 a = 1 [default = 2, features.field_presence = IMPLICIT]; }",
            "2:13",
            "default to zero",
        ),
        (
            "syntax = 'proto3';\noption features.enum_type = OPEN;",
            "2:1",
            "features need `edition",
        ),
        (
            "message M { M m = 1 [features.field_presence = LEGACY_REQUIRED]; }",
            "2:13",
            "`M` requires another",
        ),
        (
            "syntax = 'proto2';\nmessage A { required B b = 1; } message B { required A a = 1; }",
            "2:13",
            "`A` requires another",
        ),
        (
            "import 'google/protobuf/descriptor.proto'; message M { google.protobuf.Edition e = 1; }",
            "2:56",
            "`prost_types` lacks",
        ),
        (
            "message M { option map_entry = true; }",
            "2:1",
            "no entry of a map",
        ),
        (
            "enum E { Z = 0; } message M { E a = 1; bool set_a = 2; }",
            "2:40",
            "both become `set_a`",
        ),
        ("import 'x.proto';", "2:1", "x.proto -> x.proto"),
    ] {
        let has_start = text.starts_with("edition") || text.starts_with("syntax");
        let start = if has_start { "" } else { "edition = '2023';\n" };
        let error = error_of(&format!("{start}{text}"));
        assert!(
            error.starts_with(&format!("x.proto:{place}: ")) && error.contains(cause),
            "{text}\n{error}"
        );
    }
}

#[test]
fn a_file_that_is_cut_anywhere_never_panics_the_generator() {
    let text = fs::read_to_string(format!("{AWKWARD}/editions.proto")).unwrap();
    for (end, _) in text.match_indices([' ', '"', '/']) {
        let project = Project::new(&[("x.proto", &text[..end])]);
        if let Err(error) = project.compile(project.builder(), &["x.proto"]) {
            assert!(error.starts_with("x.proto:"), "{error}");
        }
    }
}

#[test]
fn only_messages_are_boxed() {
    let text = "package a; message N {}
        message M { optional string text = 1; optional N near = 2; oneof o { N far = 3; bool no = 4; } }";
    let code = generated("a.proto", text, |b| b.boxed("."));
    assert_eq!(code.matches("Box<").count(), 2, "{code}");
    let project = Project::new(&[("a.proto", text)]);
    let error = project
        .compile(project.builder().boxed("M.text"), &["a.proto"])
        .unwrap_err();
    assert!(error.contains("`a.M.text` is not a message"), "{error}");
}
