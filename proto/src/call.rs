//! Requests whose types name their replies.
//!
//! Each request is a struct. A receiver decodes a *family*: the enum of all the requests that it takes.
//! [`requests!`](crate::requests) declares both from one table.

use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Result, encode};

/// A request.
pub trait Call {
    /// The enum that its receiver decodes.
    type Family;
    /// What a success is answered with.
    type Reply: Serialize + DeserializeOwned;

    /// Encodes as the request's variant of its family does.
    fn in_family(&self) -> impl Serialize;

    /// Encodes an answer.
    fn encode(answer: Result<Self::Reply>) -> Vec<u8> {
        encode(&answer)
    }

    /// Encodes a successful one.
    fn ok(reply: Self::Reply) -> Vec<u8> {
        Self::encode(Ok(reply))
    }
}

/// A request of the family `F` that carries one of another family, whose reply is an `R`.
pub struct Carrier<F, R> {
    request: F,
    reply: PhantomData<fn() -> R>,
}

impl<F, R> Carrier<F, R> {
    /// The caller takes `R` from what `request` carries.
    pub fn new(request: F) -> Self {
        Self { request, reply: PhantomData }
    }
}

impl<F: Serialize, R: Serialize + DeserializeOwned> Call for Carrier<F, R> {
    type Family = F;
    type Reply = R;

    fn in_family(&self) -> impl Serialize {
        &self.request
    }
}

/// Declares a family of requests. Each row is `Name { fields } -> Reply;`, and gives a struct that is a [`Call`], and a
/// variant that holds it. The variants under `carrying` hold requests of other families, and are sent as a [`Carrier`].
///
/// The order is the wire format. The carriers get the first numbers, so that a new last row changes no other.
#[macro_export]
macro_rules! requests {
    (
        $(#[doc = $about:literal])*
        #[derive $derives:tt]
        $vis:vis enum $family:ident $(<$carried:ident = $default:ty>)? {
            $($(#[doc = $doc:literal])* $name:ident $({ $($fields:tt)* })? -> $reply:ty;)*
        }
        $(carrying { $($(#[$attribute:meta])* $carrier:ident $holds:tt,)* })?
    ) => {
        $(#[doc = $about])*
        #[derive $derives]
        $vis enum $family $(<$carried = $default>)? {
            $($($(#[$attribute])* $carrier $holds,)*)?
            $($(#[doc = $doc])* $name($name),)*
        }

        $($crate::requests!(@struct $(#[doc = $doc])* [$derives] $vis $name $({ $($fields)* })?);)*

        const _: () = {
            #[allow(dead_code, reason = "a carrier only takes up its number")]
            enum Variant {
                $($($carrier,)*)?
                $($name,)*
            }
            $(
                impl $crate::Call for $name {
                    type Family = $family;
                    type Reply = $reply;

                    // `postcard` writes a variant as its number and then its fields.
                    fn in_family(&self) -> impl serde::Serialize {
                        (Variant::$name as u32, self)
                    }
                }

                impl From<$name> for $family {
                    fn from(request: $name) -> Self {
                        Self::$name(request)
                    }
                }
            )*
        };
    };
    (@struct $(#[doc = $doc:literal])* [$derives:tt] $vis:vis $name:ident) => {
        $(#[doc = $doc])*
        #[derive $derives]
        $vis struct $name;
    };
    (
        @struct $(#[doc = $doc:literal])* [$derives:tt] $vis:vis $name:ident
        { $($(#[doc = $meaning:literal])* $field:ident: $type:ty),* $(,)? }
    ) => {
        $(#[doc = $doc])*
        #[derive $derives]
        #[allow(missing_docs, reason = "a request may explain its fields together")]
        $vis struct $name {
            $($(#[doc = $meaning])* $vis $field: $type,)*
        }
    };
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;
    use crate::decode;

    requests! {
        #[derive(Debug, PartialEq, Serialize, Deserialize)]
        enum Family<P = ()> {
            Bare -> ();
            Full { number: u64, text: String } -> u16;
        }
        carrying {
            Peer(P),
        }
    }

    #[test]
    fn a_request_arrives_as_its_variant() {
        let full = || Full { number: 300, text: "x".into() };
        let carrier = Carrier::<_, ()>::new(Family::Peer(7u8));
        assert_eq!(decode(&encode(&Bare.in_family())), Ok(Family::from(Bare)));
        assert_eq!(decode(&encode(&full().in_family())), Ok(Family::from(full())));
        assert_eq!(decode(&encode(&carrier.in_family())), Ok(Family::Peer(7u8)));
        assert_eq!(decode::<Result<u16>>(&Full::ok(9)), Ok(Ok(9)));
    }
}
