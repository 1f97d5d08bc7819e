# Tags and removes a checkpoint in the store and on the mirror alike. The name is looked up once,
# so that both places change the same checkpoint.

"The copies of one checkpoint, the store's first. No push is under way that could undo a change."
function copies_to_change(run::Run, which::String)
    wait(run)
    copies = choose(run, which, Deadline(nothing))
    meant = filter(copy -> same_checkpoint(copy.info, copies[1].info), copies)
    return sort!(meant; by=copy -> copy.remote)
end

"`call` takes a client's handle."
function in_store(@nospecialize(call), run::Run)
    client = connected(run)
    # The checkpoint meant may be one that is still being written.
    wait_for_saves(client, Deadline(nothing))
    with_handle(handle -> checked(() -> call(handle)), client)
end

for (verb, meaning) in (
    :tag => "Names a checkpoint, which retention then keeps.",
    :untag => "Takes a tag off a checkpoint.",
)
    here, afar = Symbol(:ckpt_, verb), Symbol(:ckpt_remote_, verb)
    @eval @doc $meaning function $verb(run::Run, which, label; mirror::Bool=true)
        text = c_text(label, "a tag")
        change_store(name) = in_store(run) do client
            @ccall gc_safe = true libckpt.$here(
                client::Handle, run.name::Cstring, name::Cstring, text::Cstring
            )::Cint
        end
        change_mirror(name) = checked() do
            @ccall gc_safe = true libckpt.$afar(
                run.mirror::Cstring, run.name::Cstring, name::Cstring, text::Cstring,
                C_NULL::Ptr{Cvoid},
            )::Cint
        end
        mirror && run.mirror !== nothing || return change_store(which_text(which))
        copies = copies_to_change(run, which_text(which))
        if $(verb == :untag) && any(copy -> text in copy.info.tags, copies)
            filter!(copy -> text in copy.info.tags, copies)
        end
        for copy in copies
            (copy.remote ? change_mirror : change_store)("id:$(copy.info.id)")
        end
    end
end

"Deletes a checkpoint. One that is tagged or being read needs `force`."
function remove(run::Run, which; force::Bool=false, mirror::Bool=true)
    mirror && run.mirror !== nothing || return remove_here(run, which_text(which), force)
    copies = copies_to_change(run, which_text(which))
    (; id, step) = copies[1].info
    for copy in copies, label in copy.info.tags
        force || throw(Busy(
            "$(run.name)@$step is tagged \"$label\"; delete the tag first, or use force=true"
        ))
    end
    copies[1].remote || remove_here(run, "id:$id", force)
    copies[end].remote && remove_afar(run, id)
    note(run.lineage, FOUND_ELSEWHERE)
    return
end

function remove_here(run::Run, name::String, force::Bool)
    in_store(run) do client
        @ccall gc_safe = true libckpt.ckpt_remove(
            client::Handle, run.name::Cstring, name::Cstring, force::Bool
        )::Cint
    end
end

"If that leaves a skipped checkpoint the newest, it is copied first, for a new node to resume from."
function remove_afar(run::Run, id::Int)
    client, name = connected(run), "id:$id"
    left = filter(each -> each.complete, with_handle(own -> store_list(own, run.name), client))
    isempty(left) || left[end].id > id || push(client.mirror, left[end].id)
    checked() do
        @ccall gc_safe = true libckpt.ckpt_remote_remove(
            run.mirror::Cstring, run.name::Cstring, name::Cstring, true::Bool, C_NULL::Ptr{Cvoid}
        )::Cint
    end
end
