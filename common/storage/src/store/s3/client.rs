//! S3 clients for each bucket, request retries, and error messages with credentials redacted.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hpipe_core::error::{Error, Result};
use hpipe_core::failure;
use hpipe_core::runtime::lock;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as ConfigKey, AwsAuthorizer};
use object_store::client::{HttpConnector, HttpRequest, HttpRequestBody};
use object_store::path::Path as Key;
use object_store::signer::Signer;
use object_store::{BackoffConfig, ClientConfigKey, ClientOptions, Error as StoreError, RetryConfig};
use reqwest::Method;

use super::http::Connector;
use crate::store::address::parse_bucket_and_key;
use crate::store::runtime::get_runtime;

/// A failed request is retried until this much time has passed since its first attempt.
const RETRY_TIMEOUT: Duration = Duration::from_secs(15);
/// A request that times out is attempted at least this many times, since one slow attempt can exceed `RETRY_TIMEOUT`.
const MIN_ATTEMPTS: usize = 3;
const SECRET_VARIABLES: [&str; 4] =
    ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_TOKEN", "AWS_SSE_CUSTOMER_KEY_BASE64"];

/// The bucket client and key of an object or a directory.
#[derive(Clone)]
pub struct ObjectLocation {
    pub bucket: AmazonS3,
    pub key: Key,
    pub path: PathBuf,
}

impl ObjectLocation {
    pub fn from_path(path: &Path) -> Result<Self> {
        static BUCKET_CLIENTS: Mutex<BTreeMap<String, Result<AmazonS3>>> = Mutex::new(BTreeMap::new());
        let (bucket_name, key) = parse_bucket_and_key(path)?;
        let key = Key::parse(key).map_err(|error| failure!("{}: {error}", path.display()))?;
        let bucket =
            lock(&BUCKET_CLIENTS).entry(bucket_name).or_insert_with_key(|name| connect_to_bucket(name)).clone();
        Ok(Self { bucket: bucket.map_err(|error| error.context(path.display()))?, key, path: path.into() })
    }

    /// `object_store` retries a request that is idempotent or was rejected with an HTTP status. This method also
    /// retries after a broken connection, so `request` must tolerate having already taken effect.
    pub async fn retry_request<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        request: impl Fn() -> F,
    ) -> Result<T, StoreError> {
        let start = Instant::now();
        let mut attempt_count = 0;
        loop {
            attempt_count += 1;
            let is_within_timeout = start.elapsed() < RETRY_TIMEOUT;
            match request().await {
                Err(error) if is_broken_connection(&error) && start.elapsed() < RETRY_TIMEOUT => {}
                // S3 returns this code, with status 400, when a request body has stalled for 20 seconds.
                Err(error)
                    if error.to_string().contains("<Code>RequestTimeout</Code>")
                        && (is_within_timeout || attempt_count < MIN_ATTEMPTS) => {}
                result => return result,
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    pub fn execute_request<T>(&self, request: impl AsyncFn() -> Result<T, StoreError>) -> Result<T> {
        get_runtime()
            .block_on(self.retry_request(|| request()))
            .map_err(|error| convert_store_error(&error).context(self.path.display()))
    }

    /// Deletes the directory marker `key/`. An `object_store` key cannot end in a slash, so the request is signed and
    /// sent directly.
    pub async fn delete_with_trailing_slash(&self) -> Result<(), StoreError> {
        let to_store_error = |source| StoreError::Generic { store: "S3", source };
        let mut url = self.bucket.signed_url(Method::DELETE, &self.key, RETRY_TIMEOUT).await?;
        url.set_query(None);
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        *request.method_mut() = Method::DELETE;
        *request.uri_mut() = format!("{url}/").parse().map_err(|error| to_store_error(Box::new(error) as _))?;
        let region = AmazonS3Builder::from_env().get_config_value(&ConfigKey::Region);
        let credential = self.bucket.credentials().get_credential().await?;
        AwsAuthorizer::new(&credential, "s3", region.as_deref().unwrap_or("us-east-1"))
            .try_authorize(&mut request, None)?;
        let client = Connector.connect(&ClientOptions::new().with_allow_http(true))?;
        let response = client.execute(request).await.map_err(|error| to_store_error(error.into()))?;
        if response.status().is_success() {
            Ok(())
        } else {
            Err(to_store_error(format!("deleting a directory marker failed with status {}", response.status()).into()))
        }
    }

    /// Like `execute_request`, but returns `None` if the object does not exist. A missing bucket is still an error.
    pub fn execute_if_exists<T>(&self, request: impl AsyncFn() -> Result<T, StoreError>) -> Result<Option<T>> {
        self.execute_request(async || match request().await {
            Err(error @ StoreError::NotFound { .. }) if !error.to_string().contains("NoSuchBucket") => Ok(None),
            result => result.map(Some),
        })
    }
}

fn is_broken_connection(error: &StoreError) -> bool {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.any(|cause| cause.is::<object_store::client::HttpError>())
}

fn connect_to_bucket(bucket: &str) -> Result<AmazonS3> {
    #[expect(
        deprecated,
        reason = "the other provider takes minutes to build, for key exchanges that S3 does not need"
    )]
    drop(rustls::crypto::ring::default_provider().install_default());
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(2), ..BackoffConfig::default() };
    let mut builder = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_retry(RetryConfig { backoff, max_retries: 100, retry_timeout: RETRY_TIMEOUT })
        .with_config(ConfigKey::Client(ClientConfigKey::Timeout), "1day")
        .with_http_connector(Connector);
    let endpoint = builder.get_config_value(&ConfigKey::S3Endpoint).or(builder.get_config_value(&ConfigKey::Endpoint));
    if endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")) {
        builder = builder.with_allow_http(true);
    }
    if let Ok(metadata_endpoint) = std::env::var("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
        builder = builder.with_metadata_endpoint(metadata_endpoint.trim_end_matches('/'));
    }
    let is_true = |value: String| value.eq_ignore_ascii_case("true");
    let is_anonymous = builder.get_config_value(&ConfigKey::SkipSignature).is_some_and(is_true);
    // These conditions mirror those of `object_store`, which falls back to the instance metadata service if none is
    // true.
    let is_set = |config_key: ConfigKey| builder.get_config_value(&config_key).is_some();
    let has_credential_source = is_set(ConfigKey::AccessKeyId)
        || is_set(ConfigKey::SecretAccessKey)
        || (is_set(ConfigKey::WebIdentityTokenFile) && is_set(ConfigKey::RoleArn))
        || is_set(ConfigKey::ContainerCredentialsRelativeUri)
        || (is_set(ConfigKey::ContainerCredentialsFullUri) && is_set(ConfigKey::ContainerAuthorizationTokenFile));
    let uses_instance_metadata = !is_anonymous && !has_credential_source;
    if uses_instance_metadata && is_set(ConfigKey::WebIdentityTokenFile) {
        return Err(failure!("AWS_WEB_IDENTITY_TOKEN_FILE is set without AWS_ROLE_ARN"));
    }
    if uses_instance_metadata && is_set(ConfigKey::ContainerCredentialsFullUri) {
        return Err(failure!(
            "AWS_CONTAINER_CREDENTIALS_FULL_URI is set without AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"
        ));
    }
    let missing_credentials_error =
        || failure!("there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    if uses_instance_metadata && std::env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(is_true) {
        return Err(missing_credentials_error());
    }
    let _runtime_guard = get_runtime().enter();
    let store = builder.build().map_err(|error| convert_store_error(&error).hint("see the AWS_ variables"))?;
    if uses_instance_metadata && get_runtime().block_on(store.credentials().get_credential()).is_err() {
        return Err(missing_credentials_error());
    }
    Ok(store)
}

/// Keeps only the S3 error code and message, or else the innermost cause, because the rest of a response may contain
/// the session token. Credential values are redacted.
pub(super) fn convert_store_error(error: &StoreError) -> Error {
    let full_message = error.to_string();
    let find_xml_element = |name: &str| Some(full_message.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let innermost = causes.last().map(ToString::to_string).unwrap_or_default();
    let innermost = innermost.split(['\n', '<']).next().unwrap_or_default().trim_end_matches([':', ' ']);
    let mut text = match (find_xml_element("Code"), find_xml_element("Message")) {
        (Some(code), Some(message)) => format!("{} ({code})", message.trim_end_matches('.')),
        _ if is_broken_connection(error) => format!("the store cannot be reached: {innermost}"),
        _ => innermost.into(),
    };
    for secret in SECRET_VARIABLES.iter().flat_map(std::env::var).filter(|secret| !secret.is_empty()) {
        text = text.replace(&secret, "***");
    }
    failure!("{text}")
}
