//! Pods come and go under load. Each `root` test has a network and a hosts file of its own.

mod root {
    use std::collections::BTreeSet;
    use std::io::Write;
    use std::path::Path;
    use std::process::Command;
    use std::sync::{Arc, Mutex};
    use std::time::Duration;

    use ringcall::{
        Certificate, Channel, ClientTlsConfig, Context, Health, Identity, Server, ServerTlsConfig,
        Status,
    };
    use ringcall_test_support::{Authority, in_own_process};
    use tempfile::{NamedTempFile, TempDir};
    use tokio::sync::oneshot;
    use tokio::task::{JoinHandle, JoinSet};

    use crate::probe::soon;

    const NAME: &str = "pods.test";

    /// Runs `test` in new namespaces, with the file that stands for `/etc/hosts`.
    fn with_own_names(test: impl AsyncFnOnce(&Path)) {
        if !in_own_process(&["RESOLV_MULTI=on", "unshare", "--mount", "--net"]) {
            return;
        }
        let hosts = NamedTempFile::new().unwrap();
        let script = "ip link set lo up && mount --bind \"$0\" /etc/hosts";
        let set_up = Command::new("sh")
            .args(["-c", script])
            .arg(hosts.path())
            .status();
        assert!(set_up.unwrap().success());
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime
            .enable_all()
            .build()
            .unwrap()
            .block_on(test(hosts.path()));
    }

    /// Gives the name these pods. The file keeps its length, so it is never seen empty.
    fn publish(hosts: &Path, pods: &[u8]) {
        let lines: String = pods
            .iter()
            .map(|pod| format!("127.0.0.{pod} {NAME}\n"))
            .collect();
        let mut file = std::fs::File::options().write(true).open(hosts).unwrap();
        file.write_all(format!("{lines:200}\n").as_bytes()).unwrap();
    }

    #[ringcall::service]
    trait Pod {
        /// The pod's number, and the caller's certificate.
        async fn meet(&self, cx: &Context) -> Result<(u8, Vec<u8>), Status>;
    }

    impl Pod for u8 {
        async fn meet(&self, cx: &Context) -> Result<(u8, Vec<u8>), Status> {
            tokio::time::sleep(Duration::from_millis(1)).await;
            Ok((
                *self,
                cx.peer().unwrap().certificates().unwrap()[0].to_vec(),
            ))
        }
    }

    struct Secret(TempDir);

    impl Secret {
        /// Replaces the files one by one, and returns the new certificate.
        fn write(&self, trusted: &[&Authority], issuer: &Authority) -> Vec<u8> {
            let (leaf, cas) = (
                issuer.issue(NAME),
                trusted.iter().map(|ca| ca.pem()).collect(),
            );
            for (name, text) in [("ca", cas), ("crt", leaf.cert.pem()), ("key", leaf.key)] {
                std::fs::write(self.0.path().join(name), text).unwrap();
            }
            leaf.cert.der().to_vec()
        }

        fn follow(&self) -> (Identity, Certificate) {
            let [ca, crt, key] = ["ca", "crt", "key"].map(|name| self.0.path().join(name));
            (
                Identity::from_pem_files(crt, key),
                Certificate::from_pem_file(ca),
            )
        }
    }

    struct Running(Health, oneshot::Sender<()>, JoinHandle<Result<(), Status>>);

    async fn start(pod: u8, secret: &Secret) -> Running {
        let (identity, ca) = secret.follow();
        let tls = ServerTlsConfig::new().identity(identity).client_ca_root(ca);
        let builder = Server::builder().tls_config(tls).unwrap().accept_grpc(true);
        let builder = builder.max_connection_age(Duration::from_millis(400));
        let server = builder
            .add_service(PodServer::new(pod))
            .bind(format!("127.0.0.{pod}:7000"));
        let (server, (stop, signal)) = (server.await.unwrap(), oneshot::channel());
        Running(
            server.health(),
            stop,
            tokio::spawn(server.serve_with_shutdown(signal)),
        )
    }

    async fn stop(Running(_, stop, served): Running) {
        drop(stop);
        soon(served).await.unwrap().unwrap();
    }

    type Answer = (u8, Vec<u8>);

    /// Callers that never rest, and what has answered them.
    struct Load {
        callers: JoinSet<Status>,
        answers: Arc<Mutex<Vec<Answer>>>,
    }

    impl Load {
        fn new(channel: Channel) -> Self {
            let (mut callers, answers) = (JoinSet::new(), Arc::<Mutex<Vec<_>>>::default());
            for _ in 0..8 {
                let (client, answers) = (PodClient::from(channel.clone()), answers.clone());
                callers.spawn(async move {
                    loop {
                        match client.meet().await {
                            Ok(answer) => answers.lock().unwrap().push(answer),
                            Err(status) => return status,
                        }
                    }
                });
            }
            Self { callers, answers }
        }

        /// Waits for 100 calls in a row that all of `pods`, and no others, see `certificate` on.
        async fn until(&mut self, pods: &[u8], certificate: &[u8]) {
            let wanted = BTreeSet::from_iter(pods.iter().map(|pod| (*pod, certificate.to_vec())));
            let settled = async {
                loop {
                    self.answers.lock().unwrap().clear();
                    while self.answers.lock().unwrap().len() < 100 {
                        tokio::time::sleep(Duration::from_millis(5)).await;
                    }
                    if BTreeSet::from_iter(self.answers.lock().unwrap().drain(..)) == wanted {
                        return;
                    }
                }
            };
            tokio::select! {
                biased;
                failed = self.callers.join_next() => panic!("a call failed: {failed:?}"),
                () = soon(settled) => {}
            }
        }
    }

    async fn roll_over(hosts: &Path, prefix: &str) {
        let (old, new) = (Authority::new("old"), Authority::new("new"));
        let secret = Secret(tempfile::tempdir().unwrap());
        let certificate = secret.write(&[&old], &old);
        let first = start(2, &secret).await;
        publish(hosts, &[2]);
        let (identity, ca) = secret.follow();
        let tls = ClientTlsConfig::new().identity(identity).ca_certificate(ca);
        let address = format!("{prefix}{NAME}:7000");
        let builder = match prefix {
            "dns:///" => Channel::builder(address),
            _ => Channel::balanced([address]),
        };
        let builder = builder.dns_refresh_interval(Duration::from_millis(100));
        let mut load = Load::new(builder.tls_config(tls).unwrap().lazy());
        load.until(&[2], &certificate).await;

        let second = start(3, &secret).await;
        publish(hosts, &[2, 3]);
        load.until(&[2, 3], &certificate).await;
        first.0.set_serving("", false);
        load.until(&[3], &certificate).await;
        first.0.set_serving("", true);
        load.until(&[2, 3], &certificate).await;

        // A pod stops while its name still has it.
        let third = start(4, &secret).await;
        stop(first).await;
        publish(hosts, &[3, 4]);
        load.until(&[3, 4], &certificate).await;

        let steps = [
            (&[&old, &new][..], &old),
            (&[&old, &new], &new),
            (&[&new], &new),
        ];
        let mut certificate = certificate;
        for (trusted, issuer) in steps {
            certificate = secret.write(trusted, issuer);
            load.until(&[3, 4], &certificate).await;
        }

        // All go at once, and a failed look-up then keeps the last answer.
        let _fourth = start(5, &secret).await;
        publish(hosts, &[5]);
        tokio::join!(stop(second), stop(third));
        load.until(&[5], &certificate).await;
        publish(hosts, &[]);
        for _ in 0..10 {
            load.until(&[5], &certificate).await;
        }
    }

    #[test]
    fn no_call_fails_while_pods_and_certificates_change_over_tcp() {
        with_own_names(async |hosts| roll_over(hosts, "tcp://").await);
    }

    #[test]
    fn no_call_fails_while_pods_and_certificates_change_over_grpc() {
        with_own_names(async |hosts| roll_over(hosts, "https://").await);
    }

    #[test]
    fn no_call_fails_while_pods_and_certificates_change_behind_a_dns_address() {
        with_own_names(async |hosts| roll_over(hosts, "dns:///").await);
    }

    #[test]
    fn a_server_listens_on_each_address_of_its_name_that_the_host_has() {
        with_own_names(async |hosts| {
            let ips = ["192.0.2.1", "::1", "127.0.0.2", "127.0.0.2", "127.0.0.3"];
            std::fs::write(hosts, ips.map(|ip| format!("{ip} {NAME}\n")).concat()).unwrap();
            let server = Server::builder().bind(format!("{NAME}:0")).await.unwrap();
            let port = server.local_addr().socket_addr().unwrap().port();
            tokio::spawn(server.serve());
            for ip in ["127.0.0.2", "127.0.0.3"] {
                Channel::connect(format!("{ip}:{port}")).await.unwrap();
            }
        });
    }
}
