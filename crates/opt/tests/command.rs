//! Runs the command as a user would.
//!
//! Each `files/NAME.fs` begins with lines `# run: ARGUMENTS`, and `NAME.out` holds what those print. Set
//! `UPDATE_EXPECT=1` to write it.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use expect_test::{expect, expect_file};

/// The exit status, and all that was printed.
fn run(arguments: &str, input: &[u8]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_firesteel-opt"));
    command.args(arguments.split_whitespace()).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // The command may refuse its input before it has read all of it.
    _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn files() -> Vec<(std::path::PathBuf, String)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files");
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let texts = paths.filter(|path| path.extension().is_some_and(|extension| extension == "fs"));
    texts.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

fn runs(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| line.strip_prefix("# run:"))
}

#[test]
fn each_file_gives_its_expected_output_which_parses_again() {
    for (path, text) in files() {
        let mut all = String::new();
        for arguments in runs(&text) {
            let (status, printed) = run(arguments, text.as_bytes());
            assert!(status != 0 || run("", printed.as_bytes()).0 == 0, "{printed}");
            all += &format!("# run:{arguments} (exit status {status})\n{printed}");
        }
        assert!(!all.is_empty(), "{path:?} has no `# run:` line");
        expect_file![path.with_extension("out")].assert_eq(&all);
    }
}

#[test]
fn a_loop_over_a_tensor_without_rows_is_refused() {
    let body = "region0 = graph {; v0: f32[] = input; return v0; }";
    let text =
        format!("v0: f32[] = input; {body}; v1: f32[9] = firesteel.scan [v0], 0, region0, 0, 1, 9, false; return v1");
    let (status, printed) = run("-p lower", text.as_bytes());
    assert!(status == 1 && printed.contains("firesteel.scan cannot take v0"), "{printed}");
}

#[test]
fn a_file_from_windows_gives_the_same() {
    for (_, text) in files() {
        let (windows, arguments) =
            (format!("\u{feff}\r\n{}", text.replace('\n', "\r\n\r\n")), runs(&text).next().unwrap());
        assert_eq!(run(arguments, windows.as_bytes()), run(arguments, text.as_bytes()));
    }
}

#[test]
fn what_is_wrong_is_named_with_its_place() {
    let (deep, long) = (format!("() = user.op {}", "[".repeat(1 << 20)), vec![b'\n'; (64 << 20) + 1]);
    let graph = b"v0: f32[2] = input\nreturn v0";
    let cases: [(&str, &[u8]); 12] = [
        ("", "\u{feff}\r\nt0: f32[2] = argument\r\n\r\nt1: f32[2 = aten.neg.default t0".as_bytes()),
        ("", b"t0: f32[2] = argument\n# caf\xe9"),
        ("", b""),
        ("", deep.as_bytes()),
        ("", &long),
        ("", b"v0: f32[2] = input; v7: f32[3] = aten.neg.default v0; return v7"),
        ("", b"t0: f32[2] = argument\nt1: f32[2] = aten.neg.default t0\n t2: f64[2] = aten.neg.default t1\nreturn t2"),
        ("-p schedule", graph),
        ("-p backward", graph),
        ("-p fuse", graph),
        ("--memory-budget -1", graph),
        ("a.fs b.fs", graph),
    ];
    let answers = cases.map(|(arguments, input)| run(arguments, input));
    let first_lines = answers.map(|(status, printed)| format!("{status} {}\n", printed.lines().next().unwrap()));
    expect![[r#"
        1 <stdin>:4:11: error: expected `]`, found `=`
        1 <stdin>:2:6: error: this is not UTF-8: save the text in that encoding
        1 <stdin>:1:1: error: expected a definition or `return`, found the end of the text
        1 <stdin>:1:79: error: this is nested more than 64 deep
        1 <stdin>: error: the text is longer than 64 MiB
        1 <stdin>:1:21: error: the result is a f32[3], but aten.neg.default gives a f32[2]
        1 <stdin>:3:2: error: the result is a f64[2], but aten.neg.default gives a f32[2]
        1 <stdin>: error: schedule: it takes primitives, which `lower` makes
        1 <stdin>: error: backward=0: the graph has 0 autograd nodes, which are made of values marked `grad`
        2 firesteel-opt: unknown pass "fuse"; the passes are functionalize, simplify, gradients, forward, backward[=N], lower, schedule
        2 firesteel-opt: cannot parse argument "-1": invalid digit found in string
        2 firesteel-opt: unexpected argument "b.fs"
    "#]].assert_eq(&first_lines.concat());
    assert_eq!(run("no/such/file.fs", b"").0, 1);
}
