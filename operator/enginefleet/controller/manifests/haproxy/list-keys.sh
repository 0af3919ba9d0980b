# Lists the keys of the tokens' Secret for tokens.lua, since Lua cannot read a directory. It starts no other process.
#
# For each line of input, it writes the directory of the Secret's current version, its keys, and then that line.
# The kubelet never changes such a directory. It points `..data` to a new one, and then deletes the old one.
while read -r question; do
  {
    if cd -P "$TOKENS/..data" 2>/dev/null; then
      printf '%s\n' "$PWD"
      for key in * .[!.]*; do
        [ -f "$key" ] && printf '%s\n' "$key"
      done
      [ . -ef "$TOKENS/..data" ] || continue
    else
      echo none
    fi
    printf '%s\n' "$question"
  } >"$SCRATCH/keys"
done
