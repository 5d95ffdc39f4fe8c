# shellcheck shell=bash
# Builds of other commits, from git history. Source this from bash.

repository=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")

# check_out COMMIT: unpacks the commit under target/commits unless it is there, and prints the folder.
check_out() {
    local hash folder
    hash=$(git -C "$repository" rev-parse --quiet --verify "$1^{commit}") || {
        echo "$1 is not a commit of this clone; a shallow clone needs \`git fetch --unshallow\`" >&2
        return 1
    }
    folder=$repository/target/commits/$hash
    if [ ! -d "$folder" ]; then
        # A half-unpacked folder must not pass for a whole one at the next run.
        mkdir -p "$folder.part" &&
            git -C "$repository" archive "$hash" | tar -x -C "$folder.part" &&
            mv "$folder.part" "$folder" || return
    fi
    echo "$folder"
}

# build_commit COMMIT: builds its command and examples for release, and prints their folder.
build_commit() {
    local folder
    folder=$(check_out "$1") &&
        (cd "$folder" && cargo build --locked --quiet --release --workspace --target-dir target) &&
        echo "$folder/target/release"
}
