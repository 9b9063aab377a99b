//! What ringcall says of devices and connections.

use std::collections::HashMap;

use super::*;
use crate::RdmaSurvey;

#[tokio::test]
async fn the_survey_agrees_with_what_a_connection_gets() {
    let survey = RdmaSurvey::take().unwrap();
    assert_eq!(survey.problem, None);
    for link in connect(&RdmaOptions::new(), &RdmaOptions::new()).await {
        let details: HashMap<_, _> = link.details().into_iter().collect();
        assert!(survey.connection_pinned_bytes >= link.counters().pinned_bytes);
        let device = survey.devices.iter().find(|d| d.name == details["device"]);
        let device = device.unwrap();
        assert_eq!(device.problem, None);
        assert_eq!(device.max_inline, details["inline size"].parse().ok());
        assert_eq!(device.shared_receive_queue, Some(link.shares_receives()));
        assert_eq!(device.tried.as_ref(), Some(&details["tried"]));
        let works = "WRITE yes, READ yes";
        assert!(details["tried"].starts_with(works), "{details:?}");

        let port = &device.ports[details["port"].parse::<usize>().unwrap() - 1];
        assert!(port.active, "{port:?}");
        assert!(!port.netdevs.is_empty(), "{port:?}");
        assert_eq!(port.active_mtu.to_string(), details["MTU"]);
        if is_iwarp(&link) {
            continue;
        }
        let mut gids = port.gids.iter().map(|gid| gid.address.to_string());
        assert!(gids.any(|gid| gid == details["local GID"]), "{details:?}");
    }
}
