//! The devices that this process has opened, and what each turned out to be able to do.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use if_addrs::Interface;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;

use super::client::connect;
use super::listener::{Listener, Token};
use super::messages;
use crate::sys::fork::PerProcess;
use crate::sys::{lock, timer};
use crate::transport::rdma::data_path::{
    Capabilities, Device, LaneKind, Nic, Queues, RdmaLink, Reads, Trial,
};
use crate::transport::rdma::verbs::{self, Card, Id, service};
use crate::transport::rdma::{RdmaOptions, RdmaSurvey};
use crate::types::{Code, Status};

/// The longest that a device may take to connect to itself, and then to do the work.
const TRIAL: Duration = Duration::from_secs(2);
const TRIAL_PAUSE: Duration = Duration::from_micros(200);

pub(super) struct Opened {
    pub(super) device: Arc<Device<Card>>,
    capabilities: OnceCell<Capabilities>,
}

impl Opened {
    /// The device that rdma_cm has chosen for this id.
    pub(super) fn of(id: &Id) -> Result<Arc<Self>, Status> {
        static ALL: PerProcess<Mutex<Vec<Arc<Opened>>>> = PerProcess::new(Mutex::default);
        let mut all = lock(&ALL);
        all.retain(|opened| !opened.device.nic.is_lost());
        if let Some(opened) = all.iter().find(|opened| opened.device.nic.carries(id)) {
            return Ok(opened.clone());
        }
        let opened = Arc::new(Self {
            device: Device::new(Card::open(id)?)?,
            capabilities: OnceCell::new(),
        });
        all.push(opened.clone());
        Ok(opened)
    }

    pub(super) fn reads(&self) -> Reads {
        self.device.nic.attributes().reads
    }

    /// A link on the current runtime, for `id` to connect.
    pub(super) async fn link(
        &self,
        id: &Arc<Id>,
        options: &RdmaOptions,
    ) -> Result<RdmaLink<Card>, Status> {
        let capabilities = self.capabilities(id).await?;
        let runtime = Handle::current();
        RdmaLink::new(
            self.device.admit(options, capabilities, Some(&runtime))?,
            id,
        )
    }

    /// They are tried once, at the address of `id`.
    async fn capabilities(&self, id: &Id) -> Result<Capabilities, Status> {
        let find = || async {
            let attributes = self.device.nic.attributes();
            let connected = timer::timeout(TRIAL, self.connect_to_itself(id)).await;
            let problem = match connected {
                Some(Ok(trial)) => return Ok(run(trial).await),
                // That says nothing of the device, and no connection could be made either.
                Some(Err(status)) if status.code() == Code::ResourceExhausted => {
                    return Err(status);
                }
                Some(Err(status)) => status.message().to_owned(),
                None => format!("no answer within {TRIAL:?}"),
            };
            let device = &attributes.name;
            tracing::info!(
                "{device} is taken at its word, as it cannot connect to itself: {problem}"
            );
            Ok(Capabilities::assumed(attributes))
        };
        self.capabilities.get_or_try_init(find).await.copied()
    }

    async fn connect_to_itself(&self, id: &Id) -> Result<Trial<Card>, Status> {
        let elsewhere = || Status::unavailable("its address leads to another device");
        let source = id.source().ok_or_else(elsewhere)?;
        let mut token = Token::new(vec![Listener::at(source)?])?;
        let param = || messages::for_lane(token.value, LaneKind::Packets, self.reads());
        let (asked, mut accepted, to) = (param(), param(), token.listeners[0].address);
        let trial = Mutex::new(None::<Trial<Card>>);
        let prepare = |id: Arc<Id>| {
            let made = || {
                let mut new = Trial::new(&self.device)?;
                (self.device.nic.carries(&id).then(|| new.add(&id))).ok_or_else(elsewhere)??;
                *lock(&trial) = Some(new);
                Ok(((), asked.clone()))
            };
            std::future::ready(made())
        };
        let accept = async {
            let request = token.next_request().await;
            accepted.reads = accepted.reads.min(request.reads);
            match &mut *lock(&trial) {
                Some(trial) if self.device.nic.carries(&request.id) => trial.add(&request.id)?,
                _ => return Err(elsewhere()),
            }
            request.id.accept(&accepted)
        };
        let options = RdmaOptions::new();
        tokio::try_join!(connect(Some(source), to, &options, prepare), accept)?;
        lock(&trial).take().ok_or_else(elsewhere)
    }
}

async fn run(mut trial: Trial<Card>) -> Capabilities {
    let finish = async {
        while trial.advance().is_none() {
            timer::sleep(TRIAL_PAUSE).await;
        }
    };
    timer::timeout(TRIAL, finish).await;
    trial.found()
}

/// The host's addresses that may be a device's, and that another host could use.
pub(super) fn interfaces() -> Vec<Interface> {
    let mut all = if_addrs::get_if_addrs().unwrap_or_default();
    let is_link_local = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    all.retain(|it| it.is_oper_up() && !it.is_loopback() && !is_link_local(it.ip()));
    all
}

pub(crate) fn survey() -> Result<RdmaSurvey, Status> {
    let mut survey = verbs::survey()?;
    if survey.problem.is_some() {
        return Ok(survey);
    }
    let (sender, results) = std::sync::mpsc::channel();
    service::runtime()?.spawn(async move {
        for interface in interfaces() {
            let id = Id::new().map(Arc::new).ok();
            let bound = id.filter(|id| id.bind(SocketAddr::new(interface.ip(), 0)).is_ok());
            if let Some((id, Ok(opened))) = bound.map(|id| (id.clone(), Opened::of(&id))) {
                let name = opened.device.nic.attributes().name.clone();
                let place = (id.device_port(), interface.name);
                _ = sender.send((name, place, examine(&opened, &id).await));
            }
        }
    });
    for (name, (port, interface), result) in results {
        let Some(device) = survey.devices.iter_mut().find(|it| it.name == name) else {
            continue;
        };
        // sysfs need not say which interface an iWARP device runs on.
        if let Some(port) = device.ports.iter_mut().find(|it| it.number == port)
            && !port.netdevs.contains(&interface)
        {
            port.netdevs.push(interface);
        }
        match result {
            Ok((queues, capabilities)) => {
                let most = &mut survey.connection_pinned_bytes;
                *most = (*most).max(queues.pinned_bytes as u64);
                device.max_inline = Some(queues.inline);
                device.shared_receive_queue = Some(queues.shares_receives);
                device.tried = Some(capabilities.to_string());
            }
            Err(status) => _ = device.problem.get_or_insert(status.message().into()),
        }
    }
    Ok(survey)
}

async fn examine(opened: &Opened, id: &Arc<Id>) -> Result<(Queues, Capabilities), Status> {
    let capabilities = opened.capabilities(id).await?;
    Ok((opened.device.try_queues(id)?, capabilities))
}
