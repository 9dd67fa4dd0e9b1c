//! The ways to a handle: by FID, from the cache, by name, and by making the file.

use std::sync::Arc;

use sheen_proto::capability::Access;
use sheen_proto::inode::Child;
use sheen_proto::mds::{Name, OpenIntent, Opened, Reached};
use sheen_proto::{Error, Fid, Result, mds};
use tokio::time::Instant;

use super::{File, OpenFile};
use crate::session::Session;
use crate::{Attr, Namespace, OpenOptions};

impl File {
    pub(crate) async fn open(
        namespace: Namespace,
        session: Arc<Session<OpenFile>>,
        fid: Fid,
        options: &OpenOptions,
    ) -> Result<(Attr, Self)> {
        let intent = options.intent();
        let check = options.permission_bits();
        let own = session.clone();
        session.to_the_end(async move { Self::open_now(namespace, &own, fid, intent, check).await }).await
    }

    async fn open_now(
        namespace: Namespace,
        session: &Arc<Session<OpenFile>>,
        fid: Fid,
        intent: OpenIntent,
        check: u16,
    ) -> Result<(Attr, Self)> {
        let shared = session.resumed_file(fid).await?;
        let mut handles = shared.handles.lock().await;
        let attr = shared.request(&handles, intent, &namespace.credentials, check).await?;
        Ok((attr.into(), Self::new(shared.clone(), &mut handles, namespace, intent.access())))
    }

    /// Opens a small file for reading with no request, if the cache has its data.
    pub(crate) async fn open_cached(
        namespace: &Namespace,
        session: &Arc<Session<OpenFile>>,
        fid: Fid,
        options: &OpenOptions,
    ) -> Result<Option<(Attr, Self)>> {
        let shared = session.resumed_file(fid).await?;
        let mut handles = shared.handles.lock().await;
        let valid = shared.is_ready() && shared.may_keep_small();
        // The cache stays locked, so that whoever makes it forget the file finds that open.
        let cache = session.cache.lock();
        let view = cache.view(fid).filter(|view| valid && view.unsettled.is_none());
        let (Some(view), Some(data)) = (view, cache.data(fid)) else { return Ok(None) };
        view.check(&namespace.credentials, options.permission_bits())?;
        let attr = shared.state.lock().open_with(data, Instant::now()).then(|| view.attr.clone());
        drop(cache);
        Ok(attr.map(|attr| {
            (attr.into(), Self::new(shared.clone(), &mut handles, namespace.clone(), Access::Read))
        }))
    }

    /// If the MDS does not open the file, this says what the name stands for.
    pub(crate) async fn open_by_name(
        namespace: Namespace,
        session: Arc<Session<OpenFile>>,
        at: Name,
        options: &OpenOptions,
    ) -> Result<Result<(Attr, Self), Child>> {
        let intent = options.intent();
        let check = options.permission_bits();
        let own = session.clone();
        let open = async move {
            own.until_logged(&[at.parent]).await;
            let ticket = own.numbers.take();
            let credentials = namespace.credentials.clone();
            let reached = own.ask(&mds::OpenAt { id: ticket.id(), credentials, at, intent, check }).await?;
            drop(ticket);
            match reached {
                Reached::Opened(opened) => {
                    Self::take_up(namespace, &own, *opened, intent, check).await.map(Ok)
                }
                Reached::Repeated(fid) => {
                    let opened = Self::open_now(namespace, &own, fid, intent, check).await;
                    if opened.is_err() {
                        let shared = own.file(fid);
                        shared.disown(&*shared.handles.lock().await).await;
                    }
                    opened.map(Ok)
                }
                Reached::Named(child) => child.map(Err).ok_or(Error::NotFound),
            }
        };
        session.to_the_end(open).await
    }

    /// Without a `name`, the file goes at its last close.
    pub(crate) async fn create(
        namespace: Namespace,
        session: Arc<Session<OpenFile>>,
        parent: Fid,
        name: Option<Vec<u8>>,
        options: &OpenOptions,
    ) -> Result<(Attr, Self)> {
        let intent = options.intent();
        let check = options.permission_bits();
        let mode = options.mode;
        let stripe = options.stripe.clone();
        let own = session.clone();
        let umask = namespace.umask | options.umask;
        let atime_nanos = options.atime_nanos;
        let create = async move {
            own.registry.backlog().drain().await;
            let request = |attempt| mds::Create {
                attempt,
                credentials: namespace.credentials.clone(),
                parent,
                name: name.clone(),
                mode,
                umask,
                stripe: stripe.clone(),
                intent,
                atime_nanos,
            };
            let at = name.clone().map(|name| Name { parent, name });
            let opened: Opened = own.change(request, &[parent], at.as_ref().as_slice()).await?;
            Self::take_up(namespace, &own, opened, intent, check).await
        };
        session.to_the_end(create).await
    }

    /// Makes a handle of a grant for a file that the request did not know the FID of.
    async fn take_up(
        namespace: Namespace,
        session: &Arc<Session<OpenFile>>,
        opened: Opened,
        intent: OpenIntent,
        check: u16,
    ) -> Result<(Attr, Self)> {
        let shared = session.resumed_file(opened.attr.fid).await?;
        let who = &namespace.credentials;
        let mut handles = shared.handles.lock().await;
        // Meanwhile another task may have found the file by its name, opened it and closed it.
        let overtaken = opened.serial <= session.state.lock().closed_serial;
        let attr = match if overtaken { None } else { shared.install(opened, Some(0)).await } {
            Some(attr) => Ok(attr),
            // The new file's mode does not bind its creator, as long as the MDS has it open.
            None => match shared.request(&handles, intent, who, 0).await {
                Err(Error::Access) => shared.request(&handles, intent, who, check).await,
                outcome => outcome,
            },
        };
        if attr.is_err() {
            shared.disown(&handles).await;
        }
        Ok((attr?.into(), Self::new(shared.clone(), &mut handles, namespace, intent.access())))
    }
}
