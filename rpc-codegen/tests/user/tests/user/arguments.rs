//! Arguments that the client's trait has and the server's lacks.

use std::collections::BTreeMap;

use ringcall::{Status, Streaming};

use crate::{assert_refused, collect, serve};

#[ringcall::message]
struct Page {
    size: u32,
}

type Labels = BTreeMap<String, u32>;

#[ringcall::service(name = "Store")]
trait Old {
    async fn remove(&self, #[serde(alias = "name")] key: String) -> Result<String, Status> {
        Ok(key)
    }
    async fn clear(&self) -> Result<(), Status> {
        Ok(())
    }
    async fn sum(&self, terms: Streaming<u32>) -> Result<u32, Status> {
        Ok(collect(terms).await?.iter().sum())
    }
    async fn list(&self, #[serde(flatten)] page: Page) -> Result<u32, Status> {
        Ok(page.size)
    }
    #[rpc(retired = ["colour"])]
    async fn label(&self, #[serde(flatten)] labels: Labels) -> Result<Labels, Status> {
        Ok(labels)
    }
}

impl Old for () {}

#[ringcall::service(name = "Store")]
trait New {
    async fn remove(&self, name: &str, dry_run: bool) -> Result<String, Status>;
    async fn clear(&self, #[serde(default)] dry_run: bool) -> Result<(), Status>;
    async fn sum(&self, start: Option<u32>, terms: Streaming<u32>) -> Result<u32, Status>;
    async fn list(&self, size: u32, after: Option<&str>) -> Result<u32, Status>;
    async fn label(&self, rank: u32) -> Result<Labels, Status>;
}

#[ringcall::service(name = "Store")]
trait Labeller {
    async fn label(
        &self,
        #[serde(flatten)] labels: Labels,
        limit: Option<u32>,
        #[serde(default)] rank: u32,
        colour: u32,
    ) -> Result<Labels, Status>;
}

fn terms() -> Streaming<u32> {
    Streaming::iter([1, 2])
}

#[tokio::test]
async fn an_argument_that_the_server_lacks_fails_the_call() {
    let new: NewClient = serve(OldServer::new(())).await;
    assert_refused(new.remove("a", true).await, "the argument `dry_run`");
    // It declares no default, so `false` may mean anything.
    assert_refused(new.remove("a", false).await, "the argument `dry_run`");
    assert_refused(new.clear(true).await, "the argument `dry_run`");
    assert_refused(new.sum(Some(0), terms()).await, "the argument `start`");
    assert_refused(new.list(5, Some("a")).await, "the argument `after`");
}

#[tokio::test]
async fn none_and_a_default_pass_a_server_that_lacks_them() {
    let new: NewClient = serve(OldServer::new(())).await;
    new.clear(false).await.unwrap();
    assert_eq!(new.sum(None, terms()).await.unwrap(), 3);
    assert_eq!(new.list(5, None).await.unwrap(), 5);
}

#[tokio::test]
async fn a_flattened_map_takes_only_what_the_client_flattened() {
    let new: NewClient = serve(OldServer::new(())).await;
    assert_refused(new.label(0).await, "the argument `rank`");

    let labeller = LabellerClient::from(new.as_ref().clone());
    let labels = Labels::from([("size".into(), 4)]);
    let label = |limit, rank| labeller.label(labels.clone(), limit, rank, 9);
    assert_eq!(label(None, 0).await.unwrap(), labels);
    assert_refused(label(Some(1), 0).await, "the argument `limit`");
    assert_refused(label(None, 1).await, "the argument `rank`");
}

#[ringcall::service(name = "Sums", codec = Prost)]
trait OldProst {
    async fn clear(&self) -> Result<(), Status> {
        Ok(())
    }
    async fn sum(&self, terms: Streaming<u32>) -> Result<u32, Status> {
        Ok(collect(terms).await?.iter().sum())
    }
}

#[ringcall::service(name = "Sums", codec = Prost)]
trait NewProst {
    async fn clear(&self, dry_run: bool) -> Result<(), Status> {
        assert!(!dry_run);
        Ok(())
    }
    async fn sum(&self, start: u32, terms: Streaming<u32>) -> Result<u32, Status> {
        Ok(100 * start + collect(terms).await?.iter().sum::<u32>())
    }
}

impl OldProst for () {}
impl NewProst for () {}

#[tokio::test]
async fn a_prost_argument_that_the_server_lacks_fails_the_call_unless_it_is_empty() {
    let new: NewProstClient = serve(OldProstServer::new(())).await;
    assert_refused(new.clear(true).await, "the argument `dry_run`");
    assert_refused(new.sum(7, terms()).await, "the argument `start`");
    new.clear(false).await.unwrap();
    assert_eq!(new.sum(0, terms()).await.unwrap(), 3);
}

#[tokio::test]
async fn the_first_item_of_a_prost_stream_is_not_taken_for_an_argument() {
    let old: OldProstClient = serve(NewProstServer::new(())).await;
    assert_eq!(old.sum(terms()).await.unwrap(), 3);
    let new = NewProstClient::from(old.as_ref().clone());
    assert_eq!(new.sum(7, terms()).await.unwrap(), 703);
}

#[ringcall::service(name = "Sums", codec = Rkyv)]
trait OldRkyv {
    async fn clear(&self) -> Result<(), Status> {
        Ok(())
    }
    async fn sum(&self, terms: Streaming<u32>) -> Result<u32, Status> {
        Ok(collect(terms).await?.iter().sum())
    }
}

#[ringcall::service(name = "Sums", codec = Rkyv)]
trait NewRkyv {
    async fn clear(&self, dry_run: bool) -> Result<(), Status>;
    async fn sum(&self, start: Option<u32>, terms: Streaming<u32>) -> Result<u32, Status>;
}

impl OldRkyv for () {}

#[tokio::test]
async fn an_rkyv_argument_that_the_server_lacks_fails_the_call_unless_it_is_none() {
    let new: NewRkyvClient = serve(OldRkyvServer::new(())).await;
    assert_refused(new.clear(false).await, "the argument `dry_run`");
    assert_refused(new.sum(Some(0), terms()).await, "the argument `start`");
    assert_eq!(new.sum(None, terms()).await.unwrap(), 3);
}

fn three() -> u32 {
    3
}

fn five() -> u32 {
    5
}

fn some_three() -> Option<u32> {
    Some(3)
}

#[ringcall::message]
#[derive(Default)]
struct Incomparable {}

#[ringcall::service(name = "Jobs")]
trait Few {
    async fn retry(&self) -> Result<u32, Status> {
        Ok(1)
    }
    async fn limit(&self) -> Result<(), Status> {
        Ok(())
    }
    async fn tag(&self) -> Result<(), Status> {
        Ok(())
    }
    async fn odd(&self) -> Result<(), Status> {
        Ok(())
    }
    #[rpc(retired = ["priority"])]
    async fn run(&self, job: u32) -> Result<u32, Status> {
        Ok(job)
    }
}

#[ringcall::service(name = "Jobs")]
trait Many {
    async fn retry(&self, #[serde(default = "three")] retries: u32) -> Result<u32, Status>;
    async fn limit(&self, #[serde(default = "some_three")] to: Option<u32>) -> Result<(), Status>;
    async fn tag(
        &self,
        #[serde(default, rename = "by")] owner: &str,
        #[serde(default)] tags: &[String],
    ) -> Result<(), Status>;
    async fn odd(&self, #[serde(default)] value: Incomparable) -> Result<(), Status>;
    async fn run(
        &self,
        #[rpc(ignorable)] hint: &str,
        priority: u8,
        job: u32,
    ) -> Result<u32, Status>;
}

#[ringcall::service(name = "Jobs")]
trait OtherDefault {
    async fn retry(&self, #[serde(default = "five")] retries: u32) -> Result<u32, Status> {
        Ok(retries)
    }
    async fn run(&self, hint: &str, priority: u8, job: u32) -> Result<u32, Status> {
        Ok(hint.len() as u32 + u32::from(priority) + job)
    }
}

impl Few for () {}
impl OtherDefault for () {}

#[tokio::test]
async fn only_the_declared_default_counts_as_the_default() {
    let many: ManyClient = serve(FewServer::new(())).await;
    many.retry(3).await.unwrap();
    assert_refused(many.retry(0).await, "`retries`");
    many.limit(Some(3)).await.unwrap();
    assert_refused(many.limit(None).await, "`to`");
    many.tag("", &[]).await.unwrap();
    assert_refused(many.tag("me", &[]).await, "`by`");
    assert_refused(many.tag("", &["a".into()]).await, "`tags`");
    assert_refused(many.odd(Incomparable {}).await, "`value`");
}

#[tokio::test]
async fn a_server_that_has_an_argument_gets_its_value_whatever_the_defaults() {
    let many: ManyClient = serve(OtherDefaultServer::new(())).await;
    assert_eq!(many.retry(3).await.unwrap(), 3);
    assert_eq!(many.run("a", 10, 100).await.unwrap(), 111);
    let few = FewClient::from(many.as_ref().clone());
    assert_eq!(few.retry().await.unwrap(), 5);
}

#[tokio::test]
async fn ignorable_and_retired_arguments_are_dropped() {
    let many: ManyClient = serve(FewServer::new(())).await;
    assert_eq!(many.run("a", 10, 100).await.unwrap(), 100);
}

macro_rules! under {
    ($module:ident, $codec:ident) => {
        mod $module {
            use super::*;

            #[ringcall::service(name = "Jobs", codec = $codec)]
            trait Without {
                async fn hinted(&self) -> Result<u32, Status> {
                    Ok(0)
                }
                #[rpc(retired = ["start"])]
                async fn sum(&self, terms: Streaming<u32>) -> Result<u32, Status> {
                    Ok(collect(terms).await?.iter().sum())
                }
            }

            #[ringcall::service(name = "Jobs", codec = $codec)]
            trait With {
                async fn hinted(&self, #[rpc(ignorable)] hint: u32) -> Result<u32, Status> {
                    Ok(hint)
                }
                async fn sum(&self, start: u32, _terms: Streaming<u32>) -> Result<u32, Status> {
                    Ok(start)
                }
            }

            impl Without for () {}
            impl With for () {}

            #[tokio::test]
            async fn ignorable_and_retired_arguments_are_dropped() {
                let client: WithClient = serve(WithoutServer::new(())).await;
                assert_eq!(client.hinted(7).await.unwrap(), 0);
                assert_eq!(client.sum(7, terms()).await.unwrap(), 3);
                let client: WithClient = serve(WithServer::new(())).await;
                assert_eq!(client.hinted(7).await.unwrap(), 7);
            }
        }
    };
}

under!(prost, Prost);
under!(rkyv, Rkyv);
