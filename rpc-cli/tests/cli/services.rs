//! The services that the program is tried on.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use ringcall::{Bytes, Context, Request, Response, Server, ServerBuilder, Status, Streaming};
use tokio::runtime::Runtime;

use self::pb::Item;
use self::pb::catalogue_server::{Catalogue, CatalogueServer};

mod pb {
    ringcall::proto!("../proto/catalogue.proto");
}

pub(crate) const PROTO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../proto/catalogue.proto");

/// Serves on loopback for as long as the tests run, and gives the address.
pub(crate) fn start(builder: ServerBuilder) -> String {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    let server = RUNTIME.block_on(builder.bind("127.0.0.1:0")).unwrap();
    let address = server.local_addr().to_string();
    RUNTIME.spawn(server.serve());
    address
}

pub(crate) fn all() -> ServerBuilder {
    Server::builder()
        .add_service(CatalogueServer::new(Shop))
        .add_service(TillServer::new(Shop))
        .add_service(VaultServer::new(Shop))
}

struct Shop;

type Reply<T> = Result<Response<T>, Status>;

impl Catalogue for Shop {
    type PartsStream = Streaming<Item>;
    type ReflectStream = Streaming<Item>;

    async fn echo(&self, request: Request<Item>) -> Reply<Item> {
        let (metadata, extensions, item) = request.into_parts();
        Ok(Response::from_parts(metadata, item, extensions))
    }

    async fn total(&self, request: Request<Streaming<Item>>) -> Reply<Item> {
        let (mut items, mut total) = (request.into_inner(), Item::default());
        while let Some(item) = items.message().await? {
            total.stock += item.stock;
        }
        Ok(total.into())
    }

    async fn parts(&self, request: Request<Item>) -> Reply<Streaming<Item>> {
        Ok(Streaming::iter(request.into_inner().parts).into())
    }

    async fn reflect(&self, request: Request<Streaming<Item>>) -> Reply<Streaming<Item>> {
        Ok(request.into_inner().into())
    }
}

#[ringcall::message]
#[derive(Debug)]
enum Payment {
    Cash,
    Card { digits: u16 },
    Voucher(String),
}

#[ringcall::message]
struct Sale {
    payment: Payment,
    weight: f32,
    price: f64,
    receipt: Bytes,
    raw: Vec<u8>,
    coupon: Option<Option<u8>>,
    serial: u128,
    counts: BTreeMap<u8, bool>,
}

#[ringcall::service(name = "shop.Till")]
trait Till {
    async fn echo(&self, sale: Sale) -> Result<Sale, Status> {
        Ok(sale)
    }

    /// Shows what arrived.
    async fn typed(
        &self,
        weights: Vec<f32>,
        price: Option<f64>,
        raw: Vec<u8>,
        borrowed: &[u8],
        #[serde(rename = "by-id")] ids: BTreeMap<u64, (i128, f32)>,
    ) -> Result<String, Status> {
        Ok(format!(
            "{weights:?} {price:?} {raw:?} {borrowed:?} {ids:?}"
        ))
    }

    async fn blob(&self, data: Bytes) -> Result<Bytes, Status> {
        Ok(data)
    }

    async fn decline(&self, payment: Payment) -> Result<(), Payment> {
        Err(payment)
    }

    async fn fail(&self, text: String) -> Result<(), Status> {
        Err(Status::with_details(
            ringcall::Code::NotFound,
            &text,
            text.clone().into(),
        ))
    }

    async fn hang(&self) -> Result<(), Status> {
        std::future::pending().await
    }

    async fn tenant(&self, cx: &Context) -> Result<Option<String>, Status> {
        let tenant = cx.metadata().get("tenant");
        Ok(tenant.map(|value| value.to_str().unwrap().into()))
    }

    async fn count(&self, to: u64) -> Result<Streaming<u64>, Status> {
        Ok(Streaming::iter(1..=to))
    }

    async fn sum(&self, start: f32, mut terms: Streaming<f32>) -> Result<f32, Status> {
        let mut sum = start;
        while let Some(term) = terms.message().await? {
            sum += term;
        }
        Ok(sum)
    }

    async fn double(&self, numbers: Streaming<u64>) -> Result<Streaming<u64>, Status> {
        Ok(numbers.convert(|n| {
            n.checked_mul(2)
                .ok_or_else(|| Status::out_of_range("too large"))
        }))
    }
}

impl Till for Shop {}

#[ringcall::service(codec = Rkyv)]
trait Vault {
    async fn open(&self, code: u32) -> Result<u32, Status> {
        Ok(code)
    }
}

impl Vault for Shop {}
