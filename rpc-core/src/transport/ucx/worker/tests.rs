//! Workers of this process that are joined to each other.

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::*;
use crate::protocol::Lend;
use crate::transport::ucx::devices::LOOPBACK;
use crate::transport::ucx::inbox::Join;
use crate::transport::ucx::loans::{Borrower, Lender};

const TOKEN: u128 = 7;

fn worker() -> Worker {
    Worker::new(Context::get(LOOPBACK).unwrap()).unwrap()
}

fn connect(from: &mut Worker, address: &[u8]) {
    // SAFETY: the address is a worker's.
    unsafe { from.connect(address) }.unwrap();
}

/// The one lane with no events that every host has is `self`. It takes a worker that talks to
/// itself, through an endpoint that does not handle failure.
#[test]
fn a_lane_that_cannot_wake_a_parked_worker_is_passed_over() {
    let mut worker = worker();
    let address = worker.address().unwrap();
    let params = sys::ucp_ep_params_t {
        field_mask: sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS.into(),
        address: address.as_ptr().cast(),
        ..Default::default()
    };
    // SAFETY: the address is a worker's.
    let code = unsafe { sys::ucp_ep_create(worker.worker, &params, &mut worker.endpoint) };
    assert_eq!(code, sys::UCS_OK);
    let lanes = worker.lanes();
    let carries_packets = |lane: &&String| lane.split(' ').any(|word| word == "am");
    let lane = lanes.iter().find(carries_packets).unwrap();
    assert!(!lane.starts_with("self/"), "{lanes:?}");
}

#[test]
fn a_failed_operation_never_frees_its_memory_under_a_live_worker() {
    let mut worker = worker();
    let failed = ptr::without_provenance_mut(sys::UCS_ERR_CONNECTION_RESET as usize);
    let [own, other] = [(); 2].map(|()| worker.inboxes().open(TOKEN).unwrap());
    let mut request = worker.track(failed, Some(own), None);
    assert!(!worker.has_ended(&mut request) && !worker.port(own).wind_down());
    assert!(worker.port(own).check().is_err() && worker.port(other).check().is_ok());
}

#[test]
fn a_loan_that_has_arrived_whole_is_delivered_though_the_link_then_fails() {
    let (mut lender, mut borrower) = (Lender::default(), Borrower::default());
    let (mut near, mut far) = (worker(), worker());
    connect(&mut near, &far.address().unwrap());
    connect(&mut far, &near.address().unwrap());
    let [own, peer] = [&mut near, &mut far].map(|end| end.inboxes().open(TOKEN).unwrap());
    far.inboxes()
        .put_join(Join::new(peer, TOKEN, own).as_bytes());

    let data = Bytes::from(vec![9; 40_000]);
    let Lend::Lent([loan, ..]) = lender.waiting.lend(&data) else {
        panic!("it was not lent");
    };
    let pool = &far.context.pool;
    (borrower.expect(pool, loan as u32, data.len(), Some(1))).unwrap();
    lender.push(&mut near.port(own), peer);
    // SAFETY: the requests in the list have not been freed.
    let is_done = |one: &Tracked| unsafe { sys::ucp_request_check_status(one.request) == 0 };
    while !far.requests.first().is_some_and(is_done) {
        near.progress();
        far.progress();
        borrower.pull(&mut far.port(peer)).unwrap();
        near.port(own).check().and(far.port(peer).check()).unwrap();
    }
    far.inboxes().fail(lost(sys::UCS_ERR_CONNECTION_RESET));
    assert!(borrower.take(&mut far.port(peer)) == Some((1, data)));
}
