//! Holds a service's credentials, and loads them again when they near expiry or are refused.
//!
//! One load runs at a time, in a task of its own, so a request that gives up does not cancel it.

use crate::source::{Error, Result};
use futures_util::{FutureExt, future::BoxFuture};
use object_store::{CredentialProvider, RetryConfig};
use parking_lot::RwLock;
use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    task::JoinHandle,
    time::{Instant, timeout},
};
use tracing::{instrument::WithSubscriber, subscriber::NoSubscriber};

const RENEW_BEFORE: Duration = Duration::from_secs(240);
const RENEW_EVERY: Duration = Duration::from_secs(10);
const RELOAD_EVERY: Duration = Duration::from_secs(1);
const LOAD_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Loaded<T> {
    pub value: T,
    pub expiry: Option<SystemTime>,
}

type Outcome<T> = Result<Arc<Loaded<T>>>;
type Latest<T> = Option<(Instant, Outcome<T>)>;

pub struct Credentials<T> {
    load: Box<dyn Fn() -> BoxFuture<'static, Result<Loaded<T>>> + Send + Sync>,
    current: Arc<RwLock<Option<Arc<Loaded<T>>>>>,
    latest: Arc<Mutex<Latest<T>>>,
}

impl<T: Send + Sync + 'static> Credentials<T> {
    pub fn new<F>(load: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Loaded<T>>> + Send + 'static,
    {
        Self {
            // The libraries behind `load` log key ids.
            load: Box::new(move || load().with_subscriber(NoSubscriber::new()).boxed()),
            current: Arc::default(),
            latest: Arc::default(),
        }
    }

    pub async fn get(&self) -> Outcome<T> {
        let current = self.current.read().clone();
        let Some(current) = current else {
            return self.reload().await;
        };
        match current
            .expiry
            .map(|at| at.duration_since(SystemTime::now()))
        {
            Some(Err(_)) => return self.reload().await,
            Some(Ok(left)) if left < RENEW_BEFORE => {
                if let Ok(latest) = self.latest.clone().try_lock_owned()
                    && latest
                        .as_ref()
                        .is_none_or(|(at, _)| at.elapsed() >= RENEW_EVERY)
                {
                    self.start(latest);
                }
            }
            _ => {}
        }
        Ok(current)
    }

    /// Returns whether there are credentials afterwards.
    pub async fn reload_any(credentials: &Option<Self>) -> bool {
        match credentials {
            Some(credentials) => credentials.reload().await.is_ok(),
            None => false,
        }
    }

    async fn reload(&self) -> Outcome<T> {
        let latest = self.latest.clone().lock_owned().await;
        match &*latest {
            Some((at, outcome)) if at.elapsed() < RELOAD_EVERY => outcome.clone(),
            _ => self
                .start(latest)
                .await
                .map_err(|error| Error::Failed(error.to_string()))?,
        }
    }

    fn start(&self, mut latest: OwnedMutexGuard<Latest<T>>) -> JoinHandle<Outcome<T>> {
        let (load, current) = ((self.load)(), self.current.clone());
        tokio::spawn(async move {
            let outcome = match timeout(LOAD_TIMEOUT, load).await {
                Ok(loaded) => loaded.map(Arc::new),
                Err(_) => Err(Error::Unavailable("loading credentials timed out".into())),
            };
            if let Ok(loaded) = &outcome {
                *current.write() = Some(loaded.clone());
            }
            *latest = Some((Instant::now(), outcome.clone()));
            outcome
        })
    }
}

/// One of `object_store`'s providers, which renew their own tokens.
pub type Provider<C> = Arc<dyn CredentialProvider<Credential = C>>;

impl<C: Send + Sync + 'static> Credentials<Provider<C>> {
    /// `build` runs again at each reload, so that it reads its files anew.
    pub fn provided(
        build: impl Fn(RetryConfig) -> object_store::Result<Provider<C>> + Send + Sync + 'static,
    ) -> Self {
        Self::new(move || {
            // Retrying is the caller's job.
            let value = build(RetryConfig {
                max_retries: 0,
                ..RetryConfig::default()
            });
            std::future::ready(
                value
                    .map(|value| Loaded {
                        value,
                        expiry: None,
                    })
                    .map_err(not_loaded),
            )
        })
    }

    pub async fn credential(&self) -> Result<Arc<C>> {
        let credential = self.get().await?.value.get_credential().await;
        if credential.is_err() {
            // A provider may never recover from an error, and its file may have been mended.
            self.reload().await?;
        }
        credential.map_err(not_loaded)
    }
}

fn not_loaded(error: object_store::Error) -> Error {
    let cause = super::http::describe(&error);
    Error::Unavailable(format!(
        "cannot load credentials (a public bucket needs --no-sign-request): {cause}"
    ))
}

/// An environment variable, unless it is blank.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    /// Each load gives the next number, good for `lifetime`.
    fn numbered(lifetime: Duration) -> Credentials<u32> {
        let loads = AtomicU32::new(0);
        Credentials::new(move || {
            let (value, expiry) = (
                loads.fetch_add(1, Relaxed),
                Some(SystemTime::now() + lifetime),
            );
            async move { Ok(Loaded { value, expiry }) }
        })
    }

    #[tokio::test(start_paused = true)]
    async fn credentials_are_renewed_before_they_expire_while_the_old_ones_serve() {
        let credentials = numbered(RENEW_BEFORE / 2);
        assert_eq!(credentials.get().await.unwrap().value, 0);
        tokio::time::sleep(RENEW_EVERY).await;
        assert_eq!(credentials.get().await.unwrap().value, 0);
        tokio::task::yield_now().await;
        assert_eq!(credentials.get().await.unwrap().value, 1);
    }

    #[tokio::test(start_paused = true)]
    async fn many_refusals_cause_one_load() {
        let credentials = numbered(RENEW_BEFORE * 10);
        credentials.get().await.unwrap();
        tokio::time::sleep(RELOAD_EVERY).await;
        let reloads = futures_util::future::join_all((0..50).map(|_| credentials.reload())).await;
        assert!(reloads.into_iter().all(|loaded| loaded.unwrap().value == 1));
    }
}
