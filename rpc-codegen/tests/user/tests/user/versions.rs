//! A client and a server built from different versions of one service.

use ringcall::{CallError, Code, Status, Streaming};

use crate::{collect, serve};

#[ringcall::message]
#[derive(Debug, PartialEq)]
struct OldPoint {
    x: u32,
    y: u32,
}

#[ringcall::message]
#[derive(Debug, PartialEq)]
struct NewPoint {
    label: Option<String>,
    y: u64,
    x: u32,
}

#[ringcall::service(name = "Plane")]
trait Old {
    async fn point(&self, x: u32, y: u32) -> Result<OldPoint, Status>;
    async fn sum(&self, terms: Streaming<u32>) -> Result<u32, Status>;
    async fn origin(&self) -> Result<u32, String>;
}

#[ringcall::service(name = "Plane")]
trait New {
    async fn added(&self) -> Result<(), Status>;
    async fn origin(&self, #[serde(default)] shift: u32) -> Result<u32, String>;
    async fn sum(&self, start: Option<u32>, terms: Streaming<u32>) -> Result<u32, Status>;
    async fn point(&self, label: Option<&str>, y: u64, x: u32) -> Result<NewPoint, Status>;
}

/// Calls the old service in ways that it cannot answer.
#[ringcall::service(name = "Plane")]
trait Wrong {
    #[rpc(name = "point")]
    async fn missing_argument(&self, x: u32) -> Result<OldPoint, Status>;
    async fn origin(&self) -> Result<u32, u8>;
    async fn sum(&self, terms: Streaming<String>) -> Result<u32, Status>;
}

#[ringcall::service(name = "Plane")]
trait AlsoWrong {
    async fn point(&self, x: u32, y: u32) -> Result<(u32, u32), Status>;
    async fn sum(&self, terms: Vec<u32>) -> Result<u32, Status>;
}

#[ringcall::service(name = "Plane", codec = Prost)]
trait OtherCodec {
    async fn origin(&self) -> Result<u32, Status>;
}

struct Plane;

impl Old for Plane {
    async fn point(&self, x: u32, y: u32) -> Result<OldPoint, Status> {
        Ok(OldPoint { x, y })
    }

    async fn sum(&self, terms: Streaming<u32>) -> Result<u32, Status> {
        Ok(collect(terms).await?.iter().sum())
    }

    async fn origin(&self) -> Result<u32, String> {
        Err("no origin".into())
    }
}

impl New for Plane {
    async fn added(&self) -> Result<(), Status> {
        Ok(())
    }

    async fn origin(&self, shift: u32) -> Result<u32, String> {
        Ok(shift)
    }

    async fn sum(&self, start: Option<u32>, terms: Streaming<u32>) -> Result<u32, Status> {
        Ok(start.unwrap_or(100) + Old::sum(self, terms).await?)
    }

    async fn point(&self, label: Option<&str>, y: u64, x: u32) -> Result<NewPoint, Status> {
        Ok(NewPoint {
            label: Some(label.unwrap_or("none").into()),
            y,
            x,
        })
    }
}

#[tokio::test]
async fn an_old_client_works_with_a_new_server() {
    let client: OldClient = serve(NewServer::new(Plane)).await;
    assert_eq!(client.point(1, 2).await.unwrap(), OldPoint { x: 1, y: 2 });
    assert_eq!(client.sum(Streaming::iter([1, 2])).await.unwrap(), 103);
    assert_eq!(client.origin().await.unwrap(), 0);
}

#[tokio::test]
async fn a_new_client_works_with_an_old_server() {
    let client: NewClient = serve(OldServer::new(Plane)).await;
    assert_eq!(
        client.point(None, 2, 1).await.unwrap(),
        NewPoint {
            label: None,
            y: 2,
            x: 1
        }
    );
    assert_eq!(client.sum(None, Streaming::iter([1, 2])).await.unwrap(), 3);
    assert_eq!(
        client.added().await.unwrap_err().code(),
        Code::Unimplemented
    );
}

#[track_caller]
fn assert_says(status: Status, words: &str) {
    assert_eq!(status.code(), Code::Internal, "{status}");
    assert!(status.message().contains(words), "{status}");
}

#[tokio::test]
async fn any_other_mismatch_fails_that_call_and_says_why() {
    let right: OldClient = serve(OldServer::new(Plane)).await;
    let channel = right.as_ref();

    let wrong = WrongClient::from(channel.clone());
    let error = wrong.missing_argument(1).await.unwrap_err();
    assert_says(
        error,
        "cannot decode the request of Plane/point: missing field `y`",
    );
    let error = wrong
        .sum(Streaming::iter(["x".repeat(100_000)]))
        .await
        .unwrap_err();
    assert!(error.message().len() < 1000);
    assert_says(
        error,
        "cannot decode a message of the stream: invalid type: string",
    );
    let Err(CallError::Status(error)) = wrong.origin().await else {
        panic!("a string was read as a number")
    };
    assert_says(error, "cannot decode the handler's error");

    let error = NewClient::from(channel.clone())
        .point(None, 1 << 40, 0)
        .await
        .unwrap_err();
    assert_says(error, "expected u32, in `y`");

    let wrong = AlsoWrongClient::from(channel.clone());
    assert_says(
        wrong.point(1, 2).await.unwrap_err(),
        "cannot decode the reply: invalid type: map",
    );
    assert_eq!(
        wrong.sum(vec![1]).await.unwrap_err().code(),
        Code::Unimplemented
    );
    let error = OtherCodecClient::from(channel.clone())
        .origin()
        .await
        .unwrap_err();
    assert_eq!(error.code(), Code::Unimplemented);

    assert_eq!(right.point(1, 2).await.unwrap(), OldPoint { x: 1, y: 2 });
}
