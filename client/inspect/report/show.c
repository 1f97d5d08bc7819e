#include "client/inspect/report/show.h"

#include "client/inspect/datum.h"
#include "proto/quantity.h"

static json_t *leaf_json(const struct leaf *leaf)
{
	json_t *json = json_pack("{so so}", "key", datum_json_text(leaf->key), "file",
				 datum_json_text(leaf->file));
	if (!leaf->tensor) {
		datum_json_set(&json, "kind", json_string(datum_kind(leaf->node)));
		datum_json_set(&json, "value", datum_json(leaf->node));
		return json;
	}
	const struct node *device = node_child(leaf->node->notes, "device");
	datum_json_set(&json, "dtype", datum_json_text(leaf->tensor->dtype));
	datum_json_set(&json, "shape", datum_json_shape(leaf->tensor));
	datum_json_set(&json, "bytes",
		       json_integer((json_int_t)bytes_add(0, tensor_bytes(leaf->tensor))));
	if (leaf->tie)
		datum_json_set(&json, "tied_to", datum_json_text(leaf->tie->key));
	if (device)
		datum_json_set(&json, "device", datum_json(device));
	return json;
}

json_t *show_report(const struct catalog *catalog)
{
	const struct source *source = catalog->source;
	json_t *tensors = json_array(), *values = json_array(), *documents = json_array();
	catalog_foreach(leaf, catalog)
		datum_json_append(leaf->tensor ? &tensors : &values, leaf_json(leaf));
	for (uint32_t i = 0; i < source->document_count; i++) {
		const struct document *document = &source->documents[i];
		datum_json_append(&documents,
				  json_pack("{so ss}", "file",
					    datum_json_text(catalog_file_name(source, document)),
					    "format", document->format));
	}
	return json_pack("{so so so so so sO? sI}", "source", datum_json_text(source->name),
			 "documents", documents, "versions", catalog_versions(catalog), "tensors",
			 tensors, "values", values, "checkpoint", source->info, "bytes_read",
			 (json_int_t)source_bytes_read(source));
}
