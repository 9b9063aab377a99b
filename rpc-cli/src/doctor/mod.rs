//! `ringcall doctor`: says which transports work on this host, and how to fix the others.

mod devices;
mod host;
mod quota;
mod trial;

use ringcall::{Address, RdmaSurvey, Transport};
use serde::Serialize;

use self::host::Host;
use crate::failure::{Failure, Result};
use crate::output::Output;
use crate::{client, values};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Also connect to this server, and say which transport is chosen and why
    #[arg(value_parser = values::address)]
    address: Option<Address>,
    /// Exit with 1 unless this transport works here, as in --require rdma
    #[arg(long, value_name = "TRANSPORT", value_parser = values::transport)]
    require: Vec<Transport>,
    #[command(flatten)]
    client: client::Options,
}

/// One thing that was looked at.
#[derive(Serialize)]
struct Check {
    name: &'static str,
    ok: bool,
    finding: String,
    /// What to do, unless the finding says so itself.
    remedy: Option<String>,
}

impl Check {
    fn new(name: &'static str, ok: bool, finding: impl Into<String>) -> Self {
        Self {
            name,
            ok,
            finding: finding.into(),
            remedy: None,
        }
    }

    /// The same check, failed.
    fn fix(self, remedy: impl Into<String>) -> Self {
        Self {
            ok: false,
            remedy: Some(remedy.into()),
            ..self
        }
    }
}

pub(crate) async fn run(options: Options, output: Output) -> Result {
    let survey = RdmaSurvey::take();
    let mut transports = Vec::new();
    for transport in values::TRANSPORTS {
        transports.extend(trial::check(transport, &survey).await);
    }
    let survey = survey.ok();
    let host = Host::read();
    let host_checks = host.checks(survey.as_ref());
    show("Transports", "no", &transports, output)?;
    show("Host", "warn", &host_checks, output)?;
    for device in survey.iter().flat_map(|survey| &survey.devices) {
        devices::describe(device)
            .iter()
            .try_for_each(|line| output.text(line))?;
    }

    let route = match &options.address {
        Some(address) => options
            .client
            .connect(address)
            .await
            .and_then(|c| c.route())
            .map(Some),
        None => Ok(None),
    };
    output.data(&serde_json::json!({
        "transports": transports,
        "host_checks": host_checks,
        "host": host,
        "rdma": survey,
        "connection": route.as_ref().ok(),
    }))?;
    if let Some(route) = route? {
        route.show(output)?;
    }
    let works = |t: &Transport| {
        transports
            .iter()
            .any(|check| check.name == t.scheme() && check.ok)
    };
    match options.require.iter().find(|transport| !works(transport)) {
        Some(transport) => Err(Failure::local(format!(
            "{transport} does not work on this host"
        ))),
        None => Ok(()),
    }
}

/// Prints a group of checks, with `failed` as the mark of those that did.
fn show(title: &str, failed: &str, checks: &[Check], output: Output) -> Result {
    output.text(title)?;
    for check in checks {
        let mark = if check.ok { "ok" } else { failed };
        output.text(format_args!(
            "  {mark:<5} {:<11} {}",
            check.name, check.finding
        ))?;
        for line in check.remedy.iter().flat_map(|remedy| remedy.lines()) {
            output.text(format_args!("{:20}{line}", ""))?;
        }
    }
    output.text("")
}
