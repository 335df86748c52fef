//! A domain's endpoints that peers can read or write through. A counter of remote accesses polls
//! them all, as any of them may serve its region.

use std::sync::{Arc, Mutex};

use crate::boundary::lock;
use crate::directory::Directory;

#[derive(Default)]
pub struct Targets(Mutex<Vec<Arc<Directory>>>);

impl Targets {
    pub fn insert(&self, directory: &Arc<Directory>) {
        lock(&self.0).push(Arc::clone(directory));
    }

    pub fn remove(&self, directory: &Arc<Directory>) {
        lock(&self.0).retain(|other| !Arc::ptr_eq(other, directory));
    }

    /// Makes progress, and leaves that to the helper thread if the caller `will_sleep`.
    pub fn poll(&self, will_sleep: bool) {
        for directory in lock(&self.0).iter() {
            // Operations are posted on shares of these, so they have no completions to lose.
            for context in (0..).map_while(|number| directory.endpoint().named(number)) {
                context.poll();
                if will_sleep {
                    context.hand_over();
                }
            }
        }
    }
}
