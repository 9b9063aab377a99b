type Result<T> = std::result::Result<T, std::io::Error>;

#[ringcall::service]
trait Disk {
    async fn size(&self, path: String) -> Result<u64>;
}

fn main() {}
