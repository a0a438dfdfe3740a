//! The macro that declares options, and the view of them that everything else works through.

use std::collections::{BTreeMap, BTreeSet};

use crate::codec::{Codec, Expected, Limits};
use crate::effect::Support;
use crate::error::{OptionsError, ProblemKind};
use crate::input::Input;
use crate::role::Role;
use crate::value::Value;

/// What is known about an option, whatever its value.
pub(crate) struct Declaration {
    pub(crate) help: &'static str,
    pub(crate) limits: Limits,
    pub(crate) role: Role,
    pub(crate) support: Support,
}

/// An option's default, and the value that the user chose in its place.
#[derive(Clone)]
pub(crate) struct Slot<T> {
    pub(crate) default: T,
    chosen: Option<T>,
}

impl<T: Codec> Slot<T> {
    pub(crate) fn new(default: T) -> Self {
        Self { default, chosen: None }
    }

    pub(crate) fn get(&self) -> &T {
        self.chosen.as_ref().unwrap_or(&self.default)
    }

    pub(crate) fn chosen(&self) -> Option<&T> {
        self.chosen.as_ref()
    }

    pub(crate) fn set(&mut self, value: T) {
        self.chosen = Some(value).filter(|value| !value.is_absent());
    }

    pub(crate) fn set_within(
        &mut self,
        key: &str,
        value: T,
        limits: Limits,
    ) -> Result<(), OptionsError> {
        if !value.within(limits) {
            let kind = ProblemKind::bad_value(key, &value.write(), T::describe(limits));
            return Err(kind.at(None).into());
        }
        self.set(value);
        Ok(())
    }
}

impl<T: Codec> PartialEq for Slot<T> {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

/// A [`Slot`] of any type.
pub(crate) trait AnySlot {
    fn is_map(&self) -> bool;
    fn describe(&self, limits: Limits) -> String;
    fn is_set(&self) -> bool;
    fn value(&self) -> Value;
    fn default_value(&self) -> Value;
    fn unset(&mut self);
    fn read(&mut self, input: &Input, limits: Limits) -> Result<(), Expected>;
    fn insert(&mut self, name: &str, input: &Input, limits: Limits) -> Result<String, Expected>;
}

impl<T: Codec> AnySlot for Slot<T> {
    fn is_map(&self) -> bool {
        T::IS_MAP
    }

    fn describe(&self, limits: Limits) -> String {
        T::describe(limits)
    }

    fn is_set(&self) -> bool {
        self.chosen.is_some()
    }

    fn value(&self) -> Value {
        self.get().write()
    }

    fn default_value(&self) -> Value {
        self.default.write()
    }

    fn unset(&mut self) {
        self.chosen = None;
    }

    fn read(&mut self, input: &Input, limits: Limits) -> Result<(), Expected> {
        T::read_within(input, limits).map(|value| self.set(value))
    }

    fn insert(&mut self, name: &str, input: &Input, limits: Limits) -> Result<String, Expected> {
        self.chosen.get_or_insert_with(|| self.default.clone()).insert(name, input, limits)
    }
}

/// A member of a group, by PopART's name and by Paddle's, which is also the Rust one.
pub(crate) struct Name {
    pub(crate) key: &'static str,
    pub(crate) snake_case: &'static str,
}

pub(crate) enum Member<'a> {
    Option(&'static Declaration, &'a dyn AnySlot),
    Group(&'a dyn Group),
}

pub(crate) enum MemberMut<'a> {
    Option(&'static Declaration, &'a mut dyn AnySlot),
    Group(&'a mut dyn Group),
}

/// A struct of options. The three lists are in the same order.
pub(crate) trait Group {
    fn names(&self) -> &'static [Name];
    fn members(&self) -> Vec<Member<'_>>;
    fn members_mut(&mut self) -> Vec<MemberMut<'_>>;
}

/// One option, under its whole dotted key.
pub(crate) struct Leaf<'a> {
    pub(crate) key: String,
    pub(crate) snake_case: String,
    pub(crate) declaration: &'static Declaration,
    pub(crate) slot: &'a dyn AnySlot,
}

/// Every option of a group, nested ones included, in the order of their declarations.
pub(crate) fn leaves(group: &dyn Group) -> Vec<Leaf<'_>> {
    let mut all = Vec::new();
    for (name, member) in group.names().iter().zip(group.members()) {
        match member {
            Member::Option(declaration, slot) => {
                let (key, snake_case) = (name.key.into(), name.snake_case.into());
                all.push(Leaf { key, snake_case, declaration, slot });
            }
            Member::Group(inner) => all.extend(leaves(inner).into_iter().map(|leaf| Leaf {
                key: format!("{}.{}", name.key, leaf.key),
                snake_case: format!("{}.{}", name.snake_case, leaf.snake_case),
                ..leaf
            })),
        }
    }
    all
}

/// The options that `keep` accepts, as nested tables.
pub(crate) fn table(group: &dyn Group, keep: fn(&dyn AnySlot) -> bool) -> Vec<(String, Value)> {
    let entries = group.names().iter().zip(group.members()).filter_map(|(name, member)| {
        let value = match member {
            Member::Option(_, slot) => keep(slot).then(|| slot.value()),
            Member::Group(inner) => {
                Some(table(inner, keep)).filter(|inner| !inner.is_empty()).map(Value::Table)
            }
        };
        Some((name.key.to_owned(), value?))
    });
    entries.collect()
}

/// What a dotted key names.
pub(crate) struct Lookup<'a, 'k> {
    /// The key in PopART's spelling, without the entry.
    pub(crate) key: String,
    pub(crate) member: MemberMut<'a>,
    /// What follows the key of a map. It may hold dots of its own.
    pub(crate) entry: Option<&'k str>,
}

pub(crate) fn find<'a, 'k>(group: &'a mut dyn Group, key: &'k str) -> Option<Lookup<'a, 'k>> {
    let (first, rest) = key.split_once('.').map_or((key, None), |(a, b)| (a, Some(b)));
    let names = group.names();
    let index = names.iter().position(|name| name.key == first || name.snake_case == first)?;
    let key = names[index].key;
    match (group.members_mut().swap_remove(index), rest) {
        (MemberMut::Group(inner), Some(rest)) => {
            find(inner, rest).map(|place| Lookup { key: format!("{key}.{}", place.key), ..place })
        }
        (MemberMut::Option(_, slot), Some(_)) if !slot.is_map() => None,
        (member, entry) => Some(Lookup { key: key.into(), member, entry }),
    }
}

/// How a getter lends out what a slot holds.
pub(crate) trait Lend<'a, T> {
    fn lend(&'a self) -> T;
}

impl<'a> Lend<'a, &'a str> for String {
    fn lend(&'a self) -> &'a str {
        self
    }
}

impl<'a, T> Lend<'a, &'a [T]> for Vec<T> {
    fn lend(&'a self) -> &'a [T] {
        self
    }
}

impl<'a, T> Lend<'a, Option<&'a [T]>> for Option<Vec<T>> {
    fn lend(&'a self) -> Option<&'a [T]> {
        self.as_deref()
    }
}

impl<'a, T> Lend<'a, &'a Self> for BTreeSet<T> {
    fn lend(&'a self) -> &'a Self {
        self
    }
}

impl<'a, K, V> Lend<'a, &'a Self> for BTreeMap<K, V> {
    fn lend(&'a self) -> &'a Self {
        self
    }
}

/// Declares a struct of options. Each has this form, and none of its parts can be left out:
///
/// ```text
/// /// Help.
/// "popartName" => FORM paddle_name: Type = default; Role, Support;
/// ```
///
/// FORM is `value`, `optional`, or `lent(GetterType)` for what is not `Copy`. Numbers add
/// `, in LIMITS` after the default, and their setter then returns a `Result`.
macro_rules! options {
    (@get $self:ident $field:ident lent) => { $crate::declare::Lend::lend($self.$field.get()) };
    (@get $self:ident $field:ident $form:ident) => { *$self.$field.get() };
    (@first $first:ty $(, $rest:ty)?) => { $first };
    (@limits) => { $crate::codec::ANY };
    (@limits $limits:expr) => { $limits };
    (@setter value $key:literal $field:ident $type:ty, $($limits:expr)?) => {
        $crate::declare::options!(@set $key $field [$type] $($limits)?);
    };
    (@setter $form:ident $key:literal $field:ident $type:ty, $($limits:expr)?) => {
        $crate::declare::options!(@set $key $field [impl Into<$type>] $($limits)?);
    };
    (@set $key:literal $field:ident [$($argument:tt)*]) => { pastey::paste! {
        #[doc = concat!("Sets [`", $key, "`](Self::", stringify!($field), ").")]
        pub fn [<set_ $field>](&mut self, value: $($argument)*) -> &mut Self {
            self.$field.set(value.into());
            self
        }
    }};
    (@set $key:literal $field:ident [$($argument:tt)*] $limits:expr) => { pastey::paste! {
        #[doc = concat!("Sets [`", $key, "`](Self::", stringify!($field), "), if in range.")]
        pub fn [<set_ $field>](
            &mut self,
            value: $($argument)*,
        ) -> Result<&mut Self, $crate::OptionsError> {
            self.$field.set_within($key, value.into(), $limits)?;
            Ok(self)
        }
    }};
    (
        $(#[$attribute:meta])*
        pub struct $group:ident $(with $flag:ident)? {$(
            $(#[doc = $help:literal])+
            $key:literal => $form:ident $(($lent:ty))? $field:ident: $type:ty
                = $default:expr $(, in $limits:expr)?; $role:expr, $support:expr;
        )*}
        $(groups {$(
            $(#[doc = $group_help:literal])+
            $group_key:literal => $group_field:ident: $group_type:ty;
        )*})?
    ) => {
        $(#[$attribute])*
        #[derive(Clone)]
        pub struct $group {
            $(pub(crate) $field: $crate::declare::Slot<$type>,)*
            $($(pub(crate) $group_field: $group_type,)*)?
            $(pub(crate) $flag: bool,)?
        }

        impl Default for $group {
            fn default() -> Self {
                Self {
                    $($field: $crate::declare::Slot::new($default),)*
                    $($($group_field: Default::default(),)*)?
                    $($flag: false,)?
                }
            }
        }

        /// Shows only the options that are set.
        impl ::std::fmt::Debug for $group {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                let mut shown = f.debug_struct(stringify!($group));
                $(shown.field(stringify!($flag), &self.$flag);)?
                for leaf in $crate::declare::leaves(self).iter().filter(|leaf| leaf.slot.is_set()) {
                    shown.field(&leaf.key, &format_args!("{}", leaf.slot.value()));
                }
                shown.finish_non_exhaustive()
            }
        }

        impl $group {
            $(
                $(#[doc = $help])+
                #[doc = concat!("\nIts key is `", $key, "`.")]
                pub fn $field(&self) -> $crate::declare::options!(@first $($lent,)? $type) {
                    $crate::declare::options!(@get self $field $form)
                }

                $crate::declare::options!(@setter $form $key $field $type, $($limits)?);
            )*
            $($(
                $(#[doc = $group_help])+
                pub fn $group_field(&self) -> &$group_type {
                    &self.$group_field
                }

                pastey::paste! {
                    #[doc = concat!("Gives the setters of `", $group_key, "`.")]
                    pub fn [<$group_field _mut>](&mut self) -> &mut $group_type {
                        &mut self.$group_field
                    }
                }
            )*)?
        }

        const _: () = {
            use $crate::declare::{Declaration, Group, Member, MemberMut, Name};

            $(
                #[allow(non_upper_case_globals, reason = "named after its field")]
                const $field: Declaration = Declaration {
                    help: concat!($($help),+),
                    limits: $crate::declare::options!(@limits $($limits)?),
                    role: $role,
                    support: $support,
                };
            )*

            impl Group for $group {
                fn names(&self) -> &'static [Name] {
                    &[
                        $(Name { key: $key, snake_case: stringify!($field) },)*
                        $($(Name { key: $group_key, snake_case: stringify!($group_field) },)*)?
                    ]
                }

                fn members(&self) -> Vec<Member<'_>> {
                    vec![
                        $(Member::Option(&$field, &self.$field),)*
                        $($(Member::Group(&self.$group_field),)*)?
                    ]
                }

                fn members_mut(&mut self) -> Vec<MemberMut<'_>> {
                    vec![
                        $(MemberMut::Option(&$field, &mut self.$field),)*
                        $($(MemberMut::Group(&mut self.$group_field),)*)?
                    ]
                }
            }
        };
    };
}

pub(crate) use options;
