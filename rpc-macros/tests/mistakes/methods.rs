use ringcall::Status;

#[ringcall::service]
trait Methods {
    fn not_async(&self) -> Result<(), Status>;
    async fn no_receiver() -> Result<(), Status>;
    async fn exclusive(&mut self) -> Result<(), Status>;
    async unsafe fn not_safe(&self) -> Result<(), Status>;
    async fn generic<T>(&self, value: T) -> Result<(), Status>;
    async fn no_result(&self) -> u32;
    async fn no_reply(&self);
    async fn twin(&self) -> Result<(), Status>;
    #[rpc(name = "twin")]
    async fn other_twin(&self) -> Result<(), Status>;
    #[rpc(fast)]
    async fn unknown_option(&self) -> Result<(), Status>;
    #[rpc(one_way)]
    async fn answered(&self) -> Result<u32, Status>;
    #[rpc(one_way)]
    async fn streamed(&self, items: ringcall::Streaming<u32>) -> Result<(), Status>;
    type Key;
}

fn main() {}
