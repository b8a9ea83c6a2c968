//! The congestion controller: quinn's Cubic, but for letting a heartbeat past a full window.
//!
//! During an outage the window fills with packets that will never be acknowledged, and QUIC's own
//! probes grow too far apart to show in time that the peer is back.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use quinn_proto::{
    RttEstimator,
    congestion::{Controller, ControllerFactory, CubicConfig},
};

/// Set for as long as the window is to be ignored, which is one packet.
pub(super) type Exemption = Arc<AtomicBool>;

pub(super) struct Settings {
    pub cubic: Arc<CubicConfig>,
    pub exemption: Exemption,
}

impl ControllerFactory for Settings {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        Box::new(Cubic(self.cubic.clone().build(now, mtu), self.exemption.clone()))
    }
}

struct Cubic(Box<dyn Controller>, Exemption);

impl Controller for Cubic {
    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, app_limited: bool, rtt: &RttEstimator) {
        self.0.on_ack(now, sent, bytes, app_limited, rtt);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, is_persistent: bool, lost_bytes: u64) {
        self.0.on_congestion_event(now, sent, is_persistent, lost_bytes);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.0.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        if self.1.load(Relaxed) { u32::MAX.into() } else { self.0.window() }
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self(self.0.clone_box(), self.1.clone()))
    }

    fn initial_window(&self) -> u64 {
        self.0.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
