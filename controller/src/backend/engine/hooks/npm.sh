#!/bin/sh
# npm takes the nearest folder above that holds node_modules for the project. Ours at / is none.
project=$PWD
while [ -n "$project" ] && [ ! -e "$project/package.json" ] && [ ! -d "$project/node_modules" ]; do
    project=${project%/*}
done
case " $* " in
*' -g '* | *' --global'* | *' --location'*) ;;
*) [ -n "$project" ] || set -- --prefix "$PWD" "$@" ;;
esac

IFS=:
for folder in $PATH; do
    [ "$folder/npm" = "$0" ] || [ ! -x "$folder/npm" ] || exec "$folder/npm" "$@"
done
echo 'npm: not found' >&2
exit 127
