//! Lets a field of a sent type be stored in a form of its own, with `#[serde(with = "As::<Form>")]`.

/// Each `Form` is declared with `#[serde(remote = "Sent")]`, so it no longer compiles once `Sent` has another field or variant.
macro_rules! stored_as {
    ($($sent:ty => $form:ty,)*) => {$(
        impl serde_with::SerializeAs<$sent> for $form {
            fn serialize_as<S: serde::Serializer>(value: &$sent, to: S) -> Result<S::Ok, S::Error> {
                <$form>::serialize(value, to)
            }
        }

        impl<'de> serde_with::DeserializeAs<'de, $sent> for $form {
            fn deserialize_as<D: serde::Deserializer<'de>>(from: D) -> Result<$sent, D::Error> {
                <$form>::deserialize(from)
            }
        }
    )*};
}

pub(crate) use stored_as;
