//! What programs that come from tonic call.

use std::error::Error;
use std::sync::Arc;

use ringcall::metadata::{AsciiMetadataKey, AsciiMetadataValue, BinaryMetadataValue};
use ringcall::{Code, MetadataMap, Server, Status};

use crate::probe::Rig;

#[test]
fn a_status_goes_to_tonic_and_back_whole() {
    let mut metadata = MetadataMap::with_capacity(1);
    metadata.insert("retries", 3_u32.into());
    metadata.insert_bin("token-bin", BinaryMetadataValue::from_bytes(&[0, 255]));
    let headers = metadata.clone().into_headers();
    assert_eq!(headers["token-bin"], "AP8");
    assert_eq!(MetadataMap::from_headers(headers), metadata);

    let own = Status::with_details_and_metadata(Code::Aborted, "é", "d".into(), metadata.clone());
    let theirs = tonic::Status::from(own);
    assert_eq!(
        theirs
            .metadata()
            .get_bin("token-bin")
            .unwrap()
            .to_bytes()
            .unwrap(),
        [0, 255][..]
    );
    let back = Status::from(theirs);
    assert_eq!(
        (back.code(), back.message(), back.details()),
        (Code::Aborted, "é", &b"d"[..])
    );
    assert_eq!(*back.metadata(), metadata);
}

#[test]
fn metadata_has_tonics_conveniences() -> ringcall::Result<()> {
    let (mut map, text) = (MetadataMap::new(), String::from("hunter2"));
    let mut secret = AsciiMetadataValue::try_from(&text)?;
    secret.set_sensitive(true);
    map.append(AsciiMetadataKey::from_bytes(b"Password")?, secret.clone());
    map.append("password", "".parse()?);
    assert!(secret == map.get("password").unwrap() && secret == text);
    assert!(
        map.entry("password")?
            .or_insert(1_u64.into())
            .is_sensitive()
    );
    assert!(map.get_all("password").iter().last().unwrap().is_empty());
    assert_eq!(map.keys().count(), 1);
    assert!(!format!("{map:?}").contains(&text));
    assert!(map.clone().into_headers()["password"].is_sensitive());
    map.clear();
    assert!(map.is_empty());
    Ok(())
}

#[test]
fn a_status_is_made_from_an_error_and_keeps_a_source() {
    let mut status = Status::from_error("no route".into());
    assert_eq!(
        (status.code(), status.message()),
        (Code::Unknown, "no route")
    );
    status.set_source(Arc::new(std::fmt::Error));
    assert!(status.source().unwrap().is::<std::fmt::Error>());
    assert_eq!(Code::Ok.description(), "The call succeeded.");
}

#[tokio::test]
async fn the_type_of_a_parsed_address_is_inferred() {
    let address = "127.0.0.1:0".parse().unwrap();
    Server::builder()
        .serve_with_shutdown(address, async {})
        .await
        .unwrap();
}

#[tokio::test]
async fn a_handler_that_is_left_out_is_unimplemented() {
    mod pb {
        ringcall::proto!("../../proto/tally.proto", generate_default_stubs = true);
    }
    impl pb::tally_server::Tally for () {}

    let rig = Rig::new(Server::builder().add_service(pb::tally_server::TallyServer::new(()))).await;
    let client = pb::tally_client::TallyClient::new(rig.channel("tcp").lazy());
    let error = client
        .count_down(pb::Number { value: 1 })
        .await
        .unwrap_err();
    assert_eq!(error.code(), Code::Unimplemented);
    assert!(error.message().contains("does not implement"), "{error}");
}
