#!/usr/bin/env bash
# Stands in for a C compiler and an archiver in a type check: it creates the files that they would write, empty.
set -eu
previous=
for word; do
    case $word in
        -Fo?*) : >"${word#-Fo}" ;;
        -out:*) : >"${word#-out:}" ;;
        *.a) : >"$word" ;;
        *) [[ $previous != -o ]] || : >"$word" ;;
    esac
    previous=$word
done
