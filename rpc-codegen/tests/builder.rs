//! The build-script API, judged by the files that it writes and the errors that it gives.

#[path = "builder/schemas.rs"]
mod schemas;

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use prost::Message;
use prost_types::FileDescriptorSet;
use ringcall_codegen::{Builder, configure};

const ECHO: &str = "syntax = \"proto3\";
package a;
// One line,
// and another.
message M { bytes data = 1; }
/* A block
 * of text. */
service Echo { rpc Say(M) returns (M); }
";

struct Project(tempfile::TempDir);

impl Project {
    fn new(files: &[(&str, &str)]) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        for (name, text) in files {
            fs::create_dir_all(project.path(name).parent().unwrap()).unwrap();
            fs::write(project.path(name), text).unwrap();
        }
        project
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn builder(&self) -> Builder {
        configure()
            .out_dir(self.path("out"))
            .emit_rerun_if_changed(false)
    }

    fn compile(&self, builder: Builder, files: &[&str]) -> Result<(), String> {
        let files: Vec<_> = files.iter().map(|name| self.path(name)).collect();
        let done = builder.compile_protos(&files, &[] as &[&str]);
        done.map_err(|error| error.to_string())
    }

    fn output(&self, name: &str) -> String {
        fs::read_to_string(self.path("out").join(name)).unwrap()
    }
}

fn generated(file: &str, text: &str, settings: fn(Builder) -> Builder) -> String {
    let project = Project::new(&[(file, text)]);
    project
        .compile(settings(project.builder()), &[file])
        .unwrap();
    project.output("a.rs")
}

fn error_of(text: &str) -> String {
    let project = Project::new(&[("x.proto", text)]);
    project
        .compile(project.builder().include_file("all.rs"), &["x.proto"])
        .unwrap_err()
}

#[test]
fn a_byte_order_mark_crlf_or_an_odd_path_changes_nothing() {
    let clean = generated("a.proto", ECHO, |b| b);
    assert!(
        clean.contains("/// One line,\n/// and another.\n"),
        "{clean}"
    );
    assert_eq!(
        generated("a.proto", &format!("\u{feff}{ECHO}"), |b| b),
        clean
    );
    assert_eq!(
        generated("a.proto", &ECHO.replace('\n', "\r\n"), |b| b),
        clean
    );
    assert_eq!(
        generated("a.proto", &ECHO.replace('\n', "\r"), |b| b),
        clean
    );
    assert_eq!(generated("déjà vu/a.proto", ECHO, |b| b), clean);
}

#[test]
fn a_projects_own_copy_of_a_well_known_file_is_not_read() {
    let project = Project::new(&[
        (
            "a.proto",
            "import \"google/protobuf/descriptor.proto\"; message M { optional google.protobuf.FileOptions o = 1; }",
        ),
        ("google/protobuf/descriptor.proto", "edition = \"2024\";"),
    ]);
    project.compile(project.builder(), &["a.proto"]).unwrap();
    assert!(
        project
            .output("_.rs")
            .contains("::ringcall::prost_types::FileOptions")
    );
}

#[test]
fn a_broken_file_gives_its_name_the_line_and_the_cause() {
    for (text, place, cause) in [
        (
            "syntax = \"proto3\";\nmessage M { int32 a = ; }",
            "x.proto:2:23: ",
            "expected",
        ),
        (
            "syntax = \"proto3\";\n\nimport \"gone.proto\";",
            "x.proto:3:1: ",
            "'gone.proto' not found",
        ),
        (
            "syntax = \"proto3\";\nmessage M { Nope a = 1; }",
            "x.proto:2:13: ",
            "'Nope' is not defined",
        ),
        (
            "// New.\nedition = \"2099\";",
            "x.proto:2:11: ",
            "edition \"2099\" is not supported",
        ),
        ("syntax = \"proto4\";", "x.proto:1:10: ", "proto4"),
    ] {
        let error = error_of(text);
        assert!(error.starts_with(place) && error.contains(cause), "{error}");
    }
}

#[test]
fn names_that_collapse_in_rust_are_both_named() {
    for (text, first, second) in [
        ("message a_b {} message A_B {}", "`a_b`", "`A_B`"),
        (
            "message M { optional int32 a_b = 1; optional int32 A_B = 2; }",
            "`M.a_b`",
            "`M.A_B`",
        ),
        (
            "message M { oneof o { int32 a_b = 1; int32 A_B = 2; } }",
            "`M.a_b`",
            "`M.A_B`",
        ),
        (
            "enum Color { RED = 0; COLOR_RED = 1; }",
            "`RED`",
            "`COLOR_RED`",
        ),
        (
            "message M {} service S { rpc GetID(M) returns (M); rpc GetId(M) returns (M); }",
            "`S.GetID`",
            "`S.GetId`",
        ),
        ("service KV {} service Kv {}", "`KV`", "`Kv`"),
        (
            "message SClient { message N {} } service S {}",
            "`SClient`",
            "`S`",
        ),
    ] {
        let error = error_of(text);
        assert!(error.starts_with("x.proto:1:"), "{error}");
        assert!(error.contains(first) && error.contains(second), "{error}");
    }
}

#[test]
fn a_message_and_a_package_clash_only_in_one_module_tree() {
    let project = Project::new(&[
        ("a.proto", "package a; message B { message C {} }"),
        ("b.proto", "package a.b; message D {}"),
    ]);
    let files = ["a.proto", "b.proto"];
    project.compile(project.builder(), &files).unwrap();
    let error = project
        .compile(project.builder().include_file("all.rs"), &files)
        .unwrap_err();
    assert!(error.contains("`a.b` and `a.B`"), "{error}");
}

#[test]
fn one_file_is_never_taken_for_another_of_its_name() {
    let project = Project::new(&[("one/a.proto", ECHO), ("two/a.proto", "package b;")]);
    let error = project
        .compile(project.builder(), &["one/a.proto", "two/a.proto"])
        .unwrap_err();
    assert!(error.contains("the same import name"), "{error}");
}

#[test]
fn either_side_can_be_left_out_or_given_attributes() {
    let sides = |settings| {
        let code = generated("a.proto", ECHO, settings);
        ["pub mod echo_client", "pub mod echo_server", "#[cfg(unix)]"]
            .map(|text| code.contains(text))
    };
    assert_eq!(sides(|b| b), [true, true, false]);
    assert_eq!(
        sides(|b| b
            .build_client(false)
            .server_mod_attribute("Echo", "#[cfg(unix)]")),
        [false, true, true]
    );
    assert_eq!(
        sides(|b| b
            .build_server(false)
            .client_mod_attribute(".b", "#[cfg(unix)]")),
        [true, false, false]
    );
}

#[test]
fn flags_reach_only_the_methods_that_they_select() {
    let source =
        "package a; message M {} service S { rpc A(M) returns (M); rpc B(M) returns (M); }";
    let code = generated("a.proto", source, |b| {
        b.build_client(false)
            .run_to_completion("S.B")
            .always_spawn(".a.S")
    });
    let (a, b) = code.split_once("\"B\"").unwrap();
    let flags =
        |code: &str| [".run_to_completion()", ".always_spawn()"].map(|flag| code.contains(flag));
    assert_eq!([flags(a), flags(b)], [[false, true], [true, true]]);
}

#[test]
fn views_are_generated_only_for_what_the_selected_methods_reach() {
    let source =
        "package a; message M { optional Inner inner = 1; } message Inner {} message Other {}
        service S { rpc A(M) returns (M); rpc B(Other) returns (Other); }";
    let code = generated("a.proto", source, |b| b.views("S.A"));
    let has_view = |name| code.contains(&format!("pub struct {name}<'a>"));
    assert_eq!(["M", "Inner", "Other"].map(has_view), [true, true, false]);
    assert!(code.contains("View<super::M>") && !code.contains("View<super::Other>"));
    assert!(!generated("a.proto", source, |b| b).contains("views"));
}

#[test]
fn a_bad_setting_is_an_error() {
    let project = Project::new(&[("a.proto", ECHO)]);
    for (builder, cause) in [
        (
            project.builder().type_attribute(".", "derive(Eq"),
            "is not an attribute",
        ),
        (
            project.builder().extern_path(".b", "not a path"),
            "is not a Rust path",
        ),
        (project.builder().extern_path("b", "::b"), "leading '.'"),
        (
            project.builder().run_to_completion("Echo.Sya"),
            "selects no method",
        ),
        (project.builder().local("Ehco"), "selects no service"),
        (
            project.builder().views("Echo.Sya"),
            "no method and no message",
        ),
        (
            project.builder().include_file("a.rs"),
            "the include file needs",
        ),
        (
            project.builder().out_dir(project.path("a.proto")),
            "cannot write",
        ),
    ] {
        let error = project.compile(builder, &["a.proto"]).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_descriptor_set_that_was_written_gives_the_same_code() {
    let project = Project::new(&[("a.proto", ECHO)]);
    let path = project.path("set.bin");
    project
        .compile(
            project.builder().file_descriptor_set_path(&path),
            &["a.proto"],
        )
        .unwrap();
    let mut set = FileDescriptorSet::decode(&fs::read(&path).unwrap()[..]).unwrap();

    project
        .builder()
        .out_dir(project.path("out/file"))
        .compile_fds_file(&path)
        .unwrap();
    assert_eq!(project.output("file/a.rs"), project.output("a.rs"));
    project
        .builder()
        .out_dir(project.path("out/value"))
        .compile_fds(set.clone())
        .unwrap();
    assert_eq!(project.output("value/a.rs"), project.output("a.rs"));

    set.file[0].source_code_info = Some(Default::default());
    project.builder().compile_fds(set.clone()).unwrap();
    assert!(!project.output("a.rs").contains("One line"));
    set.file[0].dependency.push("gone.proto".into());
    let error = project.builder().compile_fds(set).unwrap_err().to_string();
    assert!(error.contains("gone.proto"), "{error}");
}

#[test]
fn output_is_rewritten_only_when_a_file_or_its_import_changes() {
    let project = Project::new(&[("a.proto", ECHO), ("b.proto", "import \"a.proto\";")]);
    let is_rewritten = || {
        let output = fs::File::options()
            .write(true)
            .open(project.path("out/a.rs"))
            .unwrap();
        output.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        project.compile(project.builder(), &["b.proto"]).unwrap();
        output.metadata().unwrap().modified().unwrap() != SystemTime::UNIX_EPOCH
    };
    project.compile(project.builder(), &["b.proto"]).unwrap();
    assert!(!is_rewritten());
    fs::write(project.path("a.proto"), ECHO.replace("data", "body")).unwrap();
    assert!(is_rewritten());
}

#[test]
fn the_macro_makes_the_compiler_watch_imported_files() {
    let project = Project::new(&[("a.proto", ECHO), ("b.proto", "import \"a.proto\";")]);
    let input = format!("{:?}", project.path("b.proto")).parse().unwrap();
    let code = ringcall_codegen::macros::proto(input)
        .to_string()
        .replace(' ', "");
    let import = project.path("a.proto").canonicalize().unwrap();
    assert!(
        code.contains(&format!("include_bytes!({import:?})")),
        "{code}"
    );
}
