//! What a forked child may do with a device that its parent has used.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::runtime::{Builder, Runtime};

use super::*;
use crate::transport::rdma::traffic::pooled;

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn in_child(run: impl FnOnce()) {
    // SAFETY: these tests run one at a time, so the only other threads are ringcall's own, which a
    // child makes anew.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: neither call has preconditions. The first ends a child that hangs.
        unsafe {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(run)).is_err().into());
        }
    }
    let mut status = -1;
    // SAFETY: the status is a live integer.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the child failed");
}

async fn use_fully(links: &mut [DeviceLink; 2]) {
    ping_pong(links, 3).await;
    let buffer = pooled(&links[0].pool().unwrap(), &[7; 100_000]);
    let [_, fetcher] = remote::hand_over(links, &[buffer]).await;
    assert_eq!(fetcher.bulk.kept.len(), 1);
}

async fn used_links() -> [DeviceLink; 2] {
    let mut links = connect(&RdmaOptions::new(), &RdmaOptions::new()).await;
    use_fully(&mut links).await;
    links
}

#[test]
fn a_child_connects_while_its_parents_links_are_open_and_after_they_have_closed() {
    let parent = runtime();
    let mut links = parent.block_on(used_links());
    in_child(|| drop(runtime().block_on(used_links())));
    parent.block_on(use_fully(&mut links));
    drop(links);
    in_child(|| drop(runtime().block_on(used_links())));
    parent.block_on(used_links());
}

#[test]
fn a_child_that_drops_links_and_listeners_takes_nothing_from_its_parent() {
    let (parent, options) = (runtime(), RdmaOptions::new());
    let mut inherited = Some(parent.block_on(async {
        let listener = Server::new(&options, ends()).unwrap();
        (used_links().await, listener)
    }));
    in_child(|| drop(inherited.take()));
    let (mut links, listener) = inherited.unwrap();
    let used = parent.block_on(crate::sys::timer::timeout(Duration::from_secs(60), async {
        use_fully(&mut links).await;
        use_fully(&mut join(Client::new(&options, ends(), true).unwrap(), listener).await).await;
    }));
    used.expect("the parent's wake-ups were lost");
}
