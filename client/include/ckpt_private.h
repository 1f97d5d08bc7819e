/* The private functions of libckpt that libckpt-extra calls. Every file is compiled with this
 * header, which is not installed.
 *
 * Each function exists once in a process, in libckpt, and so does the state behind it: the last
 * error, the interrupt check and the fork lock. libckpt therefore has to export it, and under its
 * plain name a function of the user's program could take its place. So it gets a prefix here.
 *
 * If linking libckpt-extra fails with an undefined reference, add a line for that function. */
#pragma once

/* client/lib */
#define api_error ckpt__api_error
#define api_options ckpt__api_options
#define channel_attach ckpt__channel_attach
#define channel_call ckpt__channel_call
#define channel_close ckpt__channel_close
#define channel_open ckpt__channel_open
#define channel_retry ckpt__channel_retry
#define checkpoint_has_part ckpt__checkpoint_has_part
#define client_call ckpt__client_call
#define client_deadline ckpt__client_deadline
#define client_options ckpt__client_options
#define connection_call ckpt__connection_call
#define lineage_describe ckpt__lineage_describe
#define list_from_json ckpt__list_from_json
#define parts_choose ckpt__parts_choose
#define parts_first_absent ckpt__parts_first_absent
#define parts_include ckpt__parts_include
#define parts_open_daemon ckpt__parts_open_daemon
#define parts_open_remote ckpt__parts_open_remote
#define pin_open ckpt__pin_open
#define policy_of_pairs ckpt__policy_of_pairs
#define precedence_is_used ckpt__precedence_is_used
#define precedence_yield ckpt__precedence_yield
#define process_generation ckpt__process_generation
#define save_describe ckpt__save_describe
#define save_result ckpt__save_result
#define save_start ckpt__save_start
#define source_close ckpt__source_close
#define source_nan_count ckpt__source_nan_count
#define source_read_blobs ckpt__source_read_blobs
#define source_root ckpt__source_root
#define tensor_cursor_read ckpt__tensor_cursor_read
#define tensor_read_bytes ckpt__tensor_read_bytes
#define window_open ckpt__window_open

/* client/tensor */
#define strided_is_row_major ckpt__strided_is_row_major

/* proto */
#define arena_array ckpt__arena_array
#define arena_copy ckpt__arena_copy
#define arena_free ckpt__arena_free
#define arena_string ckpt__arena_string
#define buffer_extend ckpt__buffer_extend
#define buffer_free ckpt__buffer_free
#define buffer_has_u64 ckpt__buffer_has_u64
#define buffer_printf ckpt__buffer_printf
#define buffer_put ckpt__buffer_put
#define buffer_text ckpt__buffer_text
#define buffer_u32 ckpt__buffer_u32
#define buffer_u64 ckpt__buffer_u64
#define buffer_u8 ckpt__buffer_u8
#define checkpoint_place ckpt__checkpoint_place
#define clock_monotonic_ms ckpt__clock_monotonic_ms
#define clock_wall_s ckpt__clock_wall_s
#define code_point_is_control ckpt__code_point_is_control
#define count_parse ckpt__count_parse
#define cursor_copy ckpt__cursor_copy
#define cursor_take ckpt__cursor_take
#define cursor_u16 ckpt__cursor_u16
#define cursor_u32 ckpt__cursor_u32
#define cursor_u64 ckpt__cursor_u64
#define cursor_u8 ckpt__cursor_u8
#define cursor_varint ckpt__cursor_varint
#define deadline_in ckpt__deadline_in
#define deadline_left_ms ckpt__deadline_left_ms
#define deadline_passed ckpt__deadline_passed
#define deadline_set_interrupt ckpt__deadline_set_interrupt
#define deadline_wait ckpt__deadline_wait
#define dtype_find ckpt__dtype_find
#define dtype_narrow_value ckpt__dtype_narrow_value
#define error_format ckpt__error_format
#define error_format_errno ckpt__error_format_errno
#define error_format_prefix ckpt__error_format_prefix
#define file_name_is_safe ckpt__file_name_is_safe
#define json_text ckpt__json_text
#define key_component ckpt__key_component
#define key_matches ckpt__key_matches
#define key_pattern_check ckpt__key_pattern_check
#define key_pattern_check_seen ckpt__key_pattern_check_seen
#define key_walk ckpt__key_walk
#define layout_blame ckpt__layout_blame
#define layout_decode ckpt__layout_decode
#define layout_free ckpt__layout_free
#define layout_place ckpt__layout_place
#define lineage_sort ckpt__lineage_sort
#define lineage_standing ckpt__lineage_standing
#define node_append ckpt__node_append
#define node_child ckpt__node_child
#define node_new ckpt__node_new
#define node_new_string ckpt__node_new_string
#define node_new_tensor ckpt__node_new_tensor
#define piece_span ckpt__piece_span
#define place_compare ckpt__place_compare
#define policy_check ckpt__policy_check
#define retention_best ckpt__retention_best
#define retention_best_step ckpt__retention_best_step
#define retention_check ckpt__retention_check
#define retention_decide ckpt__retention_decide
#define retention_is_held_up ckpt__retention_is_held_up
#define retention_metric ckpt__retention_metric
#define retention_reasons ckpt__retention_reasons
#define run_name_check ckpt__run_name_check
#define tag_check ckpt__tag_check
#define tensor_bytes ckpt__tensor_bytes
#define tensor_elements ckpt__tensor_elements
#define tensor_lay_out ckpt__tensor_lay_out
#define thread_start ckpt__thread_start
#define utf8_sequence ckpt__utf8_sequence
#define which_parse ckpt__which_parse
