//! The TLS options, on both sides.

use ringcall_test_support::Issued;

use crate::program::{Serving, run};

#[test]
fn a_client_gets_through_mutual_tls_only_with_the_right_options() {
    let folder = tempfile::tempdir().unwrap();
    let own = Issued::self_signed("server.test");
    let write = |name, pem: String| {
        let path = folder.path().join(name);
        std::fs::write(&path, pem).unwrap();
        path.display().to_string()
    };
    let (cert, key) = (write("cert.pem", own.cert.pem()), write("key.pem", own.key));
    let (trust, identity) = (["--ca", &cert], ["--cert", &cert, "--key", &key]);
    let name = ["--tls-name", "server.test"];
    let server = Serving::start(&[&["tcp://127.0.0.1:0"], &trust[..], &identity].concat());

    let call = ["call", &server.address, "echo", r#"{"data": "a"}"#];
    let with = |options: &[&[&str]]| run(&[&call[..], &options.concat()].concat());
    assert_eq!(with(&[&trust, &identity, &name]).json(), "a");
    with(&[]).fails(3, &["TLS"]);
    with(&[&trust, &name]).fails(3, &["certificate"]);
    with(&[&trust, &identity]).fails(3, &["127.0.0.1", "name"]);
    with(&[&identity]).fails(2, &["--ca"]);
    with(&[&["--ca", "absent.pem"]]).fails(2, &["absent.pem"]);
}
