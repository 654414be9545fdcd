//! The init container in which a worker waits until its master's name resolves.

use serde_json::{Value, json};

use crate::framework::waiting_container;
use crate::options::Options;

/// Needs three answers in a row, because another DNS server may have cached the name as missing.
/// BusyBox has no `getent`, and its `nslookup` needs the fully qualified name.
const SCRIPT: &str = r#"zone=`awk '/^search/ {print $2}' /etc/resolv.conf`
answers=0
for try in `seq "$TRIES"`; do
  if getent hosts "$HOST" || nslookup "$HOST.$zone"; then
    answers=`expr "$answers" + 1`
  else
    answers=0
  fi >/dev/null 2>&1
  [ "$answers" -ge 3 ] && exit 0
  sleep 1
done
echo "the master $HOST did not become ready within $TRIES lookups"
exit 1"#;

pub(super) fn container(master: &str, options: &Options) -> Value {
    let env = json!([
        {"name": "HOST", "value": master},
        {"name": "TRIES", "value": options.wait_tries.to_string()},
    ]);
    waiting_container("init-pytorch", SCRIPT, env, options)
}
