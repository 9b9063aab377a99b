//! The demonstration. Its nodes inherit its standard error, which so ends only when all have exited.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::Result;

use crate::PROGRAM;

#[test]
fn it_outlives_its_leader_and_stops_by_itself() -> Result<()> {
    let output = Command::new(PROGRAM).output()?;
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout)?;
    assert!(text.starts_with("transport: shared memory\n"), "{text}");
    assert!(text.contains("\nkilled node "), "{text}");
    assert!(text.ends_with(" acknowledged writes are there\n"), "{text}");
    Ok(())
}

#[test]
fn no_node_is_left_when_it_is_killed() -> Result<()> {
    let mut program = Command::new(PROGRAM)
        .arg("tcp://127.0.0.1:0")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut lines = BufReader::new(program.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap()?, "transport: TCP");
    program.kill()?;
    let output = program.wait_with_output()?;
    assert_eq!(output.status.code(), None, "{output:?}");
    Ok(())
}

#[test]
fn a_bad_address_is_named() -> Result<()> {
    let output = Command::new(PROGRAM).arg("pigeon://127.0.0.1:0").output()?;
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr)?.contains("pigeon"));
    Ok(())
}
