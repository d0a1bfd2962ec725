//! The HTTP transport of the S3 client. It scales timeouts for slow uploads, and reports the region of a redirect.

use std::time::Duration;

use futures_util::future::BoxFuture;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use reqwest::StatusCode;

/// The timeout for receiving the next bytes of a response.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// The timeout of an upload is `READ_TIMEOUT` plus its transfer time at this rate. The kernel closes a stalled
/// connection sooner.
const MIN_UPLOAD_BYTES_PER_SECOND: usize = 2048;

#[derive(Debug)]
pub(super) struct Connector;

/// The read timeout of `object_store` also runs while a request body is sent, so uploads use a client without it.
#[derive(Debug)]
struct Transport {
    default_client: HttpClient,
    upload_client: HttpClient,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let connector = ReqwestConnector::default();
        Ok(HttpClient::new(Transport {
            default_client: connector.connect(&options.clone().with_read_timeout(READ_TIMEOUT))?,
            upload_client: connector.connect(&options.clone().with_read_timeout_disabled())?,
        }))
    }
}

impl HttpService for Transport {
    fn call<'service: 'future, 'future>(
        &'service self,
        request: HttpRequest,
    ) -> BoxFuture<'future, Result<HttpResponse, HttpError>> {
        Box::pin(async move {
            let upload_seconds = request.body().content_length() / MIN_UPLOAD_BYTES_PER_SECOND;
            let response = if upload_seconds == 0 {
                self.default_client.execute(request).await?
            } else {
                let timeout = READ_TIMEOUT + Duration::from_secs(upload_seconds as u64);
                tokio::time::timeout(timeout, self.upload_client.execute(request))
                    .await
                    .map_err(|elapsed| HttpError::new(HttpErrorKind::Timeout, elapsed))??
            };
            Ok(convert_redirect_to_error(response))
        })
    }
}

/// `object_store` discards the headers of a 301 response, so the region is moved into an error body.
fn convert_redirect_to_error(response: HttpResponse) -> HttpResponse {
    let region = response.headers().get("x-amz-bucket-region").and_then(|value| value.to_str().ok());
    match region {
        Some(region) if response.status() == StatusCode::MOVED_PERMANENTLY => {
            let message = format!("The bucket is in the region {region}; set AWS_REGION={region}");
            let body = format!("<Error><Code>PermanentRedirect</Code><Message>{message}</Message></Error>");
            let mut error = HttpResponse::new(body.into());
            *error.status_mut() = StatusCode::BAD_REQUEST;
            error
        }
        _ => response,
    }
}
