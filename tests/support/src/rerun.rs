//! Running the calling test again, in a copy of its process.

use std::process::{Command, Output};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, thread};

/// How many copies deep a process is.
const DEPTH: &str = "RINGCALL_TEST_DEPTH";

/// The command that runs the calling test alone in a new process. The copy gets `None` here.
///
/// `wrapper` is what `env` takes: variables, and then a program such as `unshare --net`. Call this
/// on the test's own thread, whose name is the test's. A copy that calls it again gets a command.
pub fn rerun(wrapper: &[&str]) -> Option<Command> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let depth = env::var(DEPTH).map_or(0, |depth| depth.parse().unwrap());
    if CALLS.fetch_add(1, Ordering::Relaxed) < depth {
        return None;
    }
    let thread = thread::current();
    let test = thread.name().expect("this is not a test's own thread");
    let mut copy = Command::new("env");
    copy.args(wrapper)
        .arg(env::current_exe().unwrap())
        .args(["--exact", test, "--nocapture"])
        .env(DEPTH, (depth + 1).to_string());
    Some(copy)
}

/// Fails, with all that the copy printed, unless it ran its test and passed.
#[track_caller]
pub fn assert_passed(copy: &Output) {
    let [stdout, stderr] = [&copy.stdout, &copy.stderr].map(|text| String::from_utf8_lossy(text));
    let passed = copy.status.success() && stdout.contains("test result: ok. 1 passed");
    assert!(passed, "{}\n{stdout}{stderr}", copy.status);
}

/// Runs [`rerun`]'s command. The copy gets true and goes on. The original gets false once the copy
/// has passed.
#[track_caller]
pub fn in_own_process(wrapper: &[&str]) -> bool {
    let Some(mut copy) = rerun(wrapper) else {
        return true;
    };
    assert_passed(&copy.output().unwrap());
    false
}
