# Maven compiles, tests, packs and installs a library, with the user's own repository as a warm cache.

prepare() {
    mkdir -p ~/.m2 src/main/java src/test/java
    [ -e ~/.m2/repository ] || cp -as /usr/share/maven-repo ~/.m2/repository
    plugin() {
        version=$(ls /usr/share/maven-repo/org/apache/maven/plugins/maven-$1-plugin | tail -n 1)
        echo "<plugin><artifactId>maven-$1-plugin</artifactId><version>$version</version></plugin>"
    }
    cat >pom.xml <<END
<project><modelVersion>4.0.0</modelVersion><groupId>test.example</groupId><artifactId>adder</artifactId><version>1</version>
<properties><maven.compiler.source>11</maven.compiler.source><maven.compiler.target>11</maven.compiler.target></properties>
<dependencies><dependency><groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version></dependency></dependencies>
<build><plugins>$(for name in resources compiler surefire jar install; do plugin $name; done)</plugins></build></project>
END
    echo 'public class Adder { public static void main(String[] a) { System.out.println(40 + 2); } }' >src/main/java/Adder.java
    echo 'public class AdderTest { @org.junit.Test public void runs() { Adder.main(null); } }' >src/test/java/AdderTest.java
}

task() {
    # Java would look the home up in /etc/passwd, which lacks a test's user.
    mvn -Dmaven.repo.local="$HOME/.m2/repository" --offline --batch-mode install >build.log || { cat build.log >&2; false; }
    grep -o 'Tests run: 1, Failures: 0, Errors: 0, Skipped: 0$' build.log
    java -cp ~/.m2/repository/test/example/adder/1/adder-1.jar Adder
}
