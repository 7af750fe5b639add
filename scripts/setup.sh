# Sourced by the other scripts, from the checkout's root: Java, and a virtual environment.

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi
}

# install_package DEBIAN_NAME FEDORA_NAME, where that needs no password.
install_package() {
    as_root true 2>/dev/null || return 1
    if command -v apt-get >/dev/null; then
        as_root apt-get update -qq && as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$1" >/dev/null
    else
        command -v dnf >/dev/null && as_root dnf install -y -q "$2"
    fi
}

has_java() {
    local major
    major=$("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1 | sed -n 's/.* version "\([0-9]*\).*/\1/p')
    [ "${major:-0}" -ge 17 ]
}

need_java() {
    has_java && return
    echo "Spark needs Java 17 or 21, and neither was found. Trying to install one." >&2
    unset JAVA_HOME
    if command -v brew >/dev/null; then
        brew install openjdk@17 && export JAVA_HOME="$(brew --prefix openjdk@17)"
    else
        install_package openjdk-17-jre-headless java-17-openjdk-headless ||
            install_package openjdk-21-jre-headless java-21-openjdk-headless
    fi || true
    hash -r
    has_java && return
    cat >&2 <<'TEXT'
Java could not be installed without a password. Install it, then run this again:
  Debian, Ubuntu:  sudo apt-get install openjdk-17-jre-headless   (or openjdk-21-jre-headless)
  Fedora, RHEL:    sudo dnf install java-21-openjdk-headless
  macOS:           brew install openjdk@17
If it is installed already, set JAVA_HOME to it.
TEXT
    exit 1
}

# environment FOLDER PIP_ARGUMENTS... makes or updates a virtual environment, and activates it.
environment() {
    local folder=$1 python=${PYTHON:-python3}
    shift
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        echo "This needs Python 3.11 or later. Install it, and name it in PYTHON if it is not python3." >&2
        exit 1
    fi
    if [ ! -x "$folder/bin/pip" ]; then
        "$python" -m venv "$folder" || { install_package python3-venv python3 && "$python" -m venv "$folder"; }
    fi
    echo "Installing into $folder" >&2
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
    activate "$folder"
}

# activate FOLDER uses that environment's own Spark and Python, whatever else the machine has.
activate() {
    unset SPARK_HOME PYSPARK_DRIVER_PYTHON
    export PATH="$(cd "$1" && pwd)/bin:$PATH" SPARK_LOCAL_IP=127.0.0.1
    export PYSPARK_PYTHON="$(command -v python)"
}
