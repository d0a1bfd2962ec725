//! Translates each `RemotePath` operation into S3 requests.

use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use futures_util::stream::TryStreamExt;
use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::multipart::{MultipartStore, PartId};
use object_store::{
    Attribute, Attributes, Error as StoreError, GetOptions, ListResult, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMode, PutMultipartOptions,
};

use super::client::{ObjectLocation, convert_store_error};
use crate::store::objects::Object;
use crate::store::remote::{ListingPage, ListingScope, PendingRead, RemotePath};
use crate::store::runtime::get_runtime;
use crate::store::{Entry, FileIdentity};

/// The object metadata key under which `Upload::token` is stored.
const TOKEN_ATTRIBUTE: Attribute = Attribute::Metadata(Cow::Borrowed("hpipe-upload"));

fn to_object(metadata: &ObjectMeta) -> Object {
    Object {
        identity: FileIdentity::from_object(metadata.size, metadata.e_tag.as_deref()),
        modified: metadata.last_modified.into(),
    }
}

impl ObjectLocation {
    async fn read_range(&self, range: Range<u64>, identity: FileIdentity) -> Result<Vec<Bytes>> {
        let request = self.retry_request(|| async {
            let options = GetOptions { range: Some(range.clone().into()), ..GetOptions::default() };
            match self.bucket.get_opts(&self.key, options).await {
                Ok(response) if to_object(&response.meta).identity == identity => {
                    response.into_stream().try_collect().await.map(Some)
                }
                Ok(_) | Err(StoreError::NotFound { .. }) => Ok(None),
                Err(error) => Err(error),
            }
        });
        let chunks = request.await.map_err(|error| convert_store_error(&error))?;
        chunks.ok_or_else(|| failure!("it was overwritten while it was being read; run the command again"))
    }

    fn to_page(&self, response: &ListResult) -> ListingPage {
        let mut page = ListingPage { entries: Vec::new(), has_marker: false };
        let directories = response.common_prefixes.iter().map(|key| (key, None));
        let objects = response.objects.iter().map(|object| (&object.location, Some(to_object(object))));
        for (key, object) in directories.chain(objects) {
            if *key == self.key {
                page.has_marker = true;
            } else {
                let name = key.filename().unwrap_or_default().into();
                page.entries.push(Entry { name, is_directory: object.is_none(), object });
            }
        }
        page
    }
}

impl RemotePath for ObjectLocation {
    fn is_root(&self) -> bool {
        self.key.is_root()
    }

    fn get(&self) -> Result<Option<Bytes>> {
        self.execute_if_exists(async || self.bucket.get(&self.key).await?.bytes().await)
    }

    fn find(&self) -> Result<Option<Object>> {
        let metadata = self.execute_if_exists(async || match self.bucket.head(&self.key).await {
            // A HEAD response has no body, so a GET request is sent to obtain the error code and message.
            Err(error)
                if error.to_string().contains("status code: 40") && !matches!(error, StoreError::NotFound { .. }) =>
            {
                self.bucket.get(&self.key).await.map(|response| response.meta)
            }
            result => result,
        })?;
        Ok(metadata.as_ref().map(to_object))
    }

    fn start_read(&self, range: Range<u64>, identity: FileIdentity) -> PendingRead {
        let location = self.clone();
        let task = get_runtime().spawn(async move { location.read_range(range, identity).await });
        Box::new(|| get_runtime().block_on(task).expect("no read is cancelled"))
    }

    fn put(&self, bytes: Bytes) -> Result<()> {
        self.execute_request(async || self.bucket.put(&self.key, bytes.clone().into()).await.map(drop))
    }

    fn try_create(&self, bytes: Bytes) -> Result<bool> {
        self.execute_request(async || {
            match self.bucket.put_opts(&self.key, bytes.clone().into(), PutMode::Create.into()).await {
                Err(StoreError::AlreadyExists { .. } | StoreError::Precondition { .. }) => Ok(false),
                result => result.map(|_| true),
            }
        })
    }

    fn publish_at(&self, destination: &Path) -> Result<bool> {
        let destination = Self::from_path(destination)?;
        Ok(self.execute_if_exists(async || self.bucket.copy(&self.key, &destination.key).await)?.is_some())
    }

    fn delete(&self) -> Result<()> {
        self.execute_if_exists(async || self.bucket.delete(&self.key).await).map(drop)
    }

    fn delete_directory_marker(&self) -> Result<()> {
        self.execute_request(async || self.delete_with_trailing_slash().await)
    }

    fn list(&self, scope: ListingScope, visit: &mut dyn FnMut(ListingPage) -> bool) -> Result<()> {
        let mut options = PaginatedListOptions::default();
        match scope {
            ListingScope::Children => options.delimiter = Some("/".into()),
            ListingScope::Descendants { page_size } => options.max_keys = Some(page_size),
        }
        let prefix = (!self.key.is_root()).then(|| format!("{}/", self.key));
        loop {
            let response =
                self.execute_request(async || self.bucket.list_paginated(prefix.as_deref(), options.clone()).await)?;
            options.page_token = response.page_token;
            if !visit(self.to_page(&response.result)) || options.page_token.is_none() {
                return Ok(());
            }
        }
    }

    fn begin_upload(&self, token: &str) -> Result<String> {
        let options = PutMultipartOptions::from(Attributes::from_iter([(TOKEN_ATTRIBUTE, token.to_owned())]));
        self.execute_request(async || self.bucket.create_multipart_opts(&self.key, options.clone()).await)
    }

    fn upload_part(&self, upload_id: &str, part_index: usize, file: &File, range: Range<u64>) -> Result<String> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start).context(self.path.display())?;
        let bytes = Bytes::from(bytes);
        let upload_id = upload_id.to_owned();
        let part = self.execute_request(async || {
            self.bucket.put_part(&self.key, &upload_id, part_index, bytes.clone().into()).await
        })?;
        Ok(part.content_id)
    }

    fn complete_upload(&self, upload_id: &str, etags: &[String], token: &str) -> Result<()> {
        let upload_id = upload_id.to_owned();
        self.execute_request(async || {
            let parts = etags.iter().map(|etag| PartId { content_id: etag.clone() }).collect();
            let Err(error) = self.bucket.complete_multipart(&self.key, &upload_id, parts).await else { return Ok(()) };
            match self.bucket.get_opts(&self.key, GetOptions { head: true, ..GetOptions::default() }).await {
                Ok(response) if response.attributes.get(&TOKEN_ATTRIBUTE).is_some_and(|stored| **stored == *token) => {
                    Ok(())
                }
                _ => Err(error),
            }
        })
    }

    fn abort_upload(&self, upload_id: &str) -> Result<()> {
        let upload_id = upload_id.to_owned();
        self.execute_if_exists(async || self.bucket.abort_multipart(&self.key, &upload_id).await).map(drop)
    }
}
