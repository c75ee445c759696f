//! Carries a key's state over from format 1, when the key is first met.
//!
//! Format 1 had the policy in each key's name, so a limiter first looks at a sample of the
//! server's keys to learn which policies its name was used with. Format 1's keys are left to
//! expire, because instances of that release may still be using them.

use std::cmp::Reverse;
use std::net::IpAddr;

use futures_util::future::join_all;
use tokio::sync::OnceCell;

use super::client::{Client, escape};
use super::operation::{Code, Operation, Status};
use super::queue::Failure;
use super::terms::{MICROSECOND, Terms};
use crate::policy::{Kind, Policy, default_capacity};
use crate::time::Nanos;

/// Each round looks at about a thousand keys.
const SCAN_ROUNDS: usize = 20;
const MAX_POLICIES: usize = 8;

#[derive(Default)]
pub(super) struct Migration(OnceCell<Survey>);

/// What the sample of the server's keys showed.
struct Survey {
    policies: Vec<Policy>,
    /// Whether to look for state under a call's own policy as well. That costs a cluster a round
    /// trip for each new key, so there it is done only if the sample was not the whole.
    tries_own_policy: bool,
}

/// A key of format 1 that may exist.
pub(super) struct OldKey {
    pub name: String,
    policy: Policy,
}

impl Migration {
    /// The keys that may hold the state of a user's `key`, those under `policy` first.
    ///
    /// The HTTP layer put `key ` before its keys, and `client ` before an address. `address` is the
    /// one that it would have used for this call, if that is not the key.
    pub async fn old_keys(
        &self,
        client: &Client,
        (key, address): (&[u8], Option<IpAddr>),
        policy: Policy,
    ) -> Result<Vec<OldKey>, Failure> {
        let survey = self.survey(client).await?;
        let mut policies = survey.policies.clone();
        let own = as_stored(policy);
        if survey.tries_own_policy && own.rate().is_some() && !policies.contains(&own) {
            policies.push(own);
        }
        policies.sort_by_key(|&policy| policy != own);
        let is_client = address.is_some();
        let address = address.or_else(|| str::from_utf8(key).ok()?.parse().ok());
        let address = address.map(|address| format!("client {address}"));
        let (name, key) = (&client.escaped_name, escape(key));
        let mut keys = Vec::new();
        for policy in policies {
            let text = policy.to_string().replace(' ', "_");
            let mut add = |key: std::fmt::Arguments<'_>| {
                let name = format!("tickgate:1:{{{name}:{key}}}:{text}");
                keys.push(OldKey { name, policy });
            };
            if !is_client {
                add(format_args!("{key}"));
                add(format_args!("key {key}"));
            }
            if let Some(address) = &address {
                add(format_args!("{}", escape(address.as_bytes())));
            }
        }
        Ok(keys)
    }

    pub async fn prepare(&self, client: &Client) -> Result<(), Failure> {
        self.survey(client).await.map(|_| ())
    }

    async fn survey(&self, client: &Client) -> Result<&Survey, Failure> {
        match self.0.get() {
            Some(survey) => Ok(survey),
            None => Box::pin(self.0.get_or_try_init(|| survey(client))).await,
        }
    }
}

async fn survey(client: &Client) -> Result<Survey, Failure> {
    let session = client.connection.session(client.deadline).await;
    let session = session.ok_or(Failure::NotSent)?;
    let mut pattern = b"tickgate:1:{".to_vec();
    // A backslash makes any character stand for itself.
    pattern.extend(client.escaped_name.bytes().flat_map(|byte| [b'\\', byte]));
    pattern.extend(b":*");
    let (mut policies, mut is_whole) = (Vec::new(), true);
    for primary in &session.primaries {
        let mut cursor = Some(0);
        for _ in 0..SCAN_ROUNDS {
            let Some(from) = cursor else { break };
            let mut scan =
                Operation::new(Code::Scan, primary.sample_key.clone(), Terms::NONE, 0, from);
            scan.text.clone_from(&pattern);
            let scan = match client.run(scan).await {
                Err(_) if session.is_cluster => break,
                // This user may not scan.
                Ok(scan) if scan.reply.status != Status::Done => break,
                outcome => outcome?,
            };
            let texts = String::from_utf8_lossy(&scan.text);
            for policy in texts.split_whitespace().filter_map(parse) {
                if !policies.contains(&policy) && policies.len() < MAX_POLICIES {
                    policies.push(policy);
                }
            }
            cursor = Some(scan.reply.figure).filter(|&next| next > 0);
        }
        is_whole &= cursor.is_none();
    }
    let tries_own_policy = !(session.is_cluster && is_whole);
    Ok(Survey {
        policies,
        tries_own_policy,
    })
}

/// Reads a policy as it stands in a key, such as `token_bucket_100/min_burst_100`.
fn parse(text: &str) -> Option<Policy> {
    text.replace('_', " ").replacen(' ', "_", 1).parse().ok()
}

/// Format 1's leaky bucket had its amount as its default capacity.
fn as_stored(policy: Policy) -> Policy {
    match policy.0 {
        Kind::LeakyBucket { rate, capacity } if capacity == default_capacity(rate) => {
            Policy::leaky_bucket(rate, rate.amount()).unwrap_or(policy)
        }
        #[cfg(feature = "calendar")]
        Kind::CalendarWindow { .. } => Policy::unlimited(),
        _ => policy,
    }
}

/// Gives `key` the state of one of `old_keys`, unless it has a record already. That is the first
/// one that exists under the first policy, or else the one that counts for longest.
pub(super) async fn import(client: &Client, key: &str, old_keys: &[OldKey]) -> Result<(), Failure> {
    let read = |old: &OldKey| Operation::new(Code::Read, old.name.clone(), Terms::NONE, 0, 0);
    let reads: Vec<_> = old_keys.iter().map(|old| client.run(read(old))).collect();
    let reads: Vec<_> = join_all(reads).await.into_iter().zip(old_keys).collect();
    let mut found = Vec::new();
    for (read, old) in reads {
        // On a cluster it may be on a primary that is down, which must not stop this key.
        found.extend(
            read.ok()
                .filter(|read| !read.text.is_empty())
                .map(|read| (read, old.policy)),
        );
    }
    // Of equal ranks the first is taken.
    let rank = |(read, policy): &(Operation, Policy)| {
        (*policy != old_keys[0].policy).then_some(Reverse(read.reply.figure))
    };
    let Some((read, policy)) = found.into_iter().min_by_key(rank) else {
        return Ok(());
    };
    let terms = Terms {
        policy,
        since: Some(Nanos::ZERO),
        reach: Nanos::ZERO,
    };
    // A bucket's permit was its period in microseconds, in lowest terms with its amount.
    let unit = policy.rate().map_or(1, |rate| {
        let period = rate.nanos().0 / MICROSECOND;
        period / num_integer::gcd(rate.amount(), period)
    });
    let mut import = Operation::new(Code::Import, key.to_owned(), terms, unit, read.reply.figure);
    import.text = read.text;
    client.run(import).await.map(|_| ())
}
