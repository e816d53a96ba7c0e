//! A table of routes, which are described by the types that their handlers take and return.

use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts};
use axum::http::Method;
use axum::response::IntoResponse;
use axum::routing::{MethodFilter, on};
use axum::{Json, Router};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Value, json};

use crate::Gateway;
use crate::failure::{Body, Failure, Id, Outcome, Query};
use crate::user::User;

const PREFIX: &str = "/sandkeep/v1";

pub struct Routes {
    pub router: Router<Arc<Gateway>>,
    paths: Value,
    schemas: SchemaGenerator,
}

/// A part of a request or an answer that says so in an operation of the document.
pub trait Described {
    fn describe(_operation: &mut Value, _: &mut SchemaGenerator) {}
}

fn add_parameter(operation: &mut Value, parameter: Value) {
    operation["parameters"].as_array_mut().into_iter().for_each(|all| all.push(parameter.clone()));
}

impl Described for () {}

impl Described for Id {
    fn describe(operation: &mut Value, _: &mut SchemaGenerator) {
        add_parameter(
            operation,
            json!({ "name": "id", "in": "path", "required": true, "schema": { "type": "string", "minLength": 1 } }),
        );
    }
}

impl<T: JsonSchema> Described for Query<T> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
        for (name, schema) in
            T::json_schema(schemas).as_value()["properties"].as_object().into_iter().flatten()
        {
            let mut schema = schema.clone();
            // A query has no null.
            if let Some(kind) = schema["type"].get(0).cloned() {
                schema["type"] = kind;
            }
            add_parameter(operation, json!({ "name": name, "in": "query", "schema": schema }));
        }
    }
}

impl<T: JsonSchema> Described for Body<T> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
        operation["requestBody"] = json!({ "content": { "application/json": { "schema": schemas.subschema_for::<T>() } } });
    }
}

impl<T: JsonSchema> Described for Json<T> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
        operation["responses"]["200"] = json!({ "description": "The result", "content": { "application/json": { "schema": schemas.subschema_for::<T>() } } });
    }
}

impl Routes {
    pub fn new() -> Self {
        let settings = SchemaSettings::draft2020_12()
            .with(|it| it.definitions_path = "/components/schemas".into());
        // Generators of types take a field that has a default for one that is always there.
        let settings = settings
            .with_transform(RecursiveTransform(|schema: &mut Schema| _ = schema.remove("default")));
        Self { router: Router::new(), paths: json!({}), schemas: settings.into_generator() }
    }

    pub fn add<Head, Rest, Kind, Answer, Work>(
        mut self,
        method: Method,
        path: &str,
        name: &str,
        summary: &str,
        handler: fn(User, Head, Rest) -> Work,
    ) -> Self
    where
        Head: Described + FromRequestParts<Arc<Gateway>> + Send + 'static,
        Rest: Described + FromRequest<Arc<Gateway>, Kind> + Send + 'static,
        Kind: 'static,
        Answer: Described + IntoResponse + 'static,
        Work: Future<Output = Outcome<Answer>> + Send + 'static,
    {
        let failure = json!({ "description": "What is wrong", "content": { "application/json": { "schema": self.schemas.subschema_for::<Failure>() } } });
        let mut operation = json!({ "operationId": name, "summary": summary, "parameters": [], "responses": { "default": failure } });
        for describe in [Head::describe, Rest::describe, Answer::describe] {
            describe(&mut operation, &mut self.schemas);
        }
        let path = format!("{PREFIX}{path}");
        self.paths[&path][method.as_str().to_lowercase()] = operation;
        self.router =
            self.router.route(&path, on(method.try_into().unwrap_or(MethodFilter::GET), handler));
        self
    }

    pub fn document(mut self) -> Value {
        json!({
            "openapi": "3.1.0",
            "info": {
                "title": "Sandkeep",
                "version": env!("CARGO_PKG_VERSION"),
                "description": "What Sandkeep adds to the sandboxes that E2B's SDKs make. A sandbox goes by its id or its name.",
            },
            "security": [{ "token": [] }],
            "paths": self.paths,
            "components": {
                "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
                "schemas": self.schemas.take_definitions(true),
            },
        })
    }
}
