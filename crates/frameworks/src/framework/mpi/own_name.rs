//! The init container in which a launcher waits for its own DNS record.
//!
//! A pod's record appears a moment after its containers have started, and `mpirun` tries only once.
//! MPICH and Intel MPI have each worker call the launcher back by name. Open MPI 4 looks up the
//! hostfile's names to tell which is its own.

use serde_json::{Value, json};

use crate::framework::waiting_container;
use crate::options::Options;

/// Longer than a DNS server caches an answer. The job then starts anyway: it may not need the name.
const MAX_TRIES: u32 = 60;

/// After a restart, the name has the old pod's address at first. One DNS server's answer says
/// nothing of another's cache, so it takes three in a row.
const SCRIPT: &str = r#"zone=`awk '/^search/ {print $2}' /etc/resolv.conf`
answers=0
for try in `seq "$TRIES"`; do
  if { getent hosts "$HOST"; nslookup "$HOST.$zone"; } 2>/dev/null | grep -qwF "$ADDRESS"; then
    answers=`expr "$answers" + 1`
  else
    answers=0
  fi
  [ "$answers" -ge 3 ] && exit 0
  sleep 1
done
echo "$HOST still does not resolve to $ADDRESS, so workers may fail to reach the launcher""#;

pub(super) fn container(host: &str, options: &Options) -> Option<Value> {
    let tries = Some(options.wait_tries.min(MAX_TRIES)).filter(|tries| *tries > 0)?;
    let env = json!([
        {"name": "HOST", "value": host},
        {"name": "TRIES", "value": tries.to_string()},
        {"name": "ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
    ]);
    Some(waiting_container("wait-for-dns", SCRIPT, env, options))
}
